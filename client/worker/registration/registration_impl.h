#ifndef GPUMEMD_CLIENT_WORKER_REGISTRATION_REGISTRATION_IMPL_H_
#define GPUMEMD_CLIENT_WORKER_REGISTRATION_REGISTRATION_IMPL_H_

#include <unistd.h>

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "client/worker/collectives/collectives.h"
#include "client/worker/registration/path_tracker.h"
#include "gpumemd/registration.h"

namespace gpumemd {

// What the registrations with one communicator share. Thread-safe.
class Registry {
 public:
  // Null once the communicator has closed.
  static std::shared_ptr<Registry> Of(Collectives& collectives);

  std::vector<std::shared_ptr<Registration::Impl>> Members();
  void Add(const std::shared_ptr<Registration::Impl>& registration);

  // Numbers that are the same on all ranks, as they are drawn only on what the
  // ranks have agreed. A window's lasts until Forget.
  uint64_t NumberRegistration();
  uint64_t NumberWindow();
  void Forget(uint64_t window);
  // NCCL places a window by those before it, so the ranks must have the same.
  std::string DescribeWindows();

 private:
  std::mutex mutex_;
  std::vector<std::weak_ptr<Registration::Impl>> members_;
  uint64_t last_registration_ = 0;
  uint64_t last_window_ = 0;
  std::set<uint64_t> windows_;
};

// One pool's registration with one communicator.
class Registration::Impl {
 public:
  // As Registration::Create, for a communicator on `device`.
  static absl::StatusOr<Registration> Create(
      const Pool& pool, Collectives& collectives, Device device,
      const RegistrationOptions& options);

  Impl(Pool pool, Collectives& collectives, std::shared_ptr<Registry> registry,
       RegistrationOptions options);
  Impl(const Impl&) = delete;

  static std::vector<BufferReport> ReportAll();

  std::vector<BufferReport> Report();
  // Waits for the device, deregisters all, and never calls the communicator
  // again. Returns each failure once.
  absl::Status Close();
  // For a communicator that is closing: does not wait, and leaves a failure for
  // Close.
  void Detach();

 private:
  struct Segment {
    SegmentView view;
    // Why the call that mapped it could not register it.
    std::string failure;
    // The rest is set once it is registered.
    std::optional<RangeHandle> range;
    uint64_t window_number = 0;
  };

  // Starts to follow the pool. The result is what callers share, and closes the
  // registration with its last copy.
  static std::shared_ptr<Impl> Open(const std::shared_ptr<Impl>& fresh);
  // Several groups can borrow one NCCL communicator.
  bool RepeatsWindowsOf(Impl& other) const;
  // Create's collective part.
  absl::Status Begin(const RegistrationOptions& options, absl::Status status,
                     const std::string& obstacle);
  absl::Status AfterChange();
  void AfterFailure(const absl::Status& failure);
  absl::Status AfterSleep(const absl::Status& outcome);
  absl::Status MayConsent();

  // These need `mutex_`.
  // Whether the other ranks take part in every change.
  bool InStep() const;
  // Whether they take part in a sleep. Windows need that, and so does NVLS: if
  // one rank registers anew, NCCL makes new bindings on all, and never releases
  // the old ones of those that had not deregistered.
  bool SleepsInStep() const;
  Collectives& GroupFor(const RegistrationOptions& options) const;
  std::vector<Segment*> Unregistered();
  // Collective: registers the segments on all ranks or on none.
  absl::Status EnrolTogether(const RegistrationOptions& options,
                             const std::vector<Segment*>& segments,
                             absl::Status status, std::string obstacle);
  absl::Status Enrol(Segment& segment);
  void Withdraw(Segment& segment);
  bool IsImported(const Segment& segment) const;
  PathTracker::Range RangeOf(const Segment& segment) const;
  std::string DescribePlan(const std::vector<Segment*>& segments) const;

  const pid_t owner_ = getpid();
  Pool pool_;
  const std::shared_ptr<Registry> registry_;
  // Only `agreement` changes, under `mutex_`.
  RegistrationOptions options_;
  void* const comm_;
  const int rank_;
  // Open's result.
  std::weak_ptr<Impl> shared_;

  // Taken after the pool's locks.
  std::mutex mutex_;
  // Null once closed.
  Collectives* collectives_;
  // 0 until the ranks have first agreed.
  uint64_t number_ = 0;
  // Whether NCCL may use NVLS for plain buffers, on any rank.
  bool nvls_ = false;
  // Those that are mapped, by id.
  std::map<uint64_t, Segment> segments_;
  // By id, why the ranks have agreed to leave a segment unregistered until
  // Create is repeated.
  std::map<uint64_t, std::string> left_out_;
  // While awake. A segment keeps its failure through rehoming, which the other
  // ranks may not need, and so must not lead to a collective.
  Segment last_unmapped_;
  // The others woke when this rank could not, and will not join its next try.
  bool wakes_alone_ = false;
  // A deregistration's, which no call has returned yet.
  absl::Status failure_;
};

}  // namespace gpumemd

#endif  // GPUMEMD_CLIENT_WORKER_REGISTRATION_REGISTRATION_IMPL_H_
