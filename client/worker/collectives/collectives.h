#ifndef GPUMEMD_CLIENT_WORKER_COLLECTIVES_COLLECTIVES_H_
#define GPUMEMD_CLIENT_WORKER_COLLECTIVES_COLLECTIVES_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "gpumemd/communicator.h"

namespace gpumemd {

// What NCCL gave for a range. The handle is null where NCCL declined without an
// error, and on a library that has no registration.
struct RangeHandle {
  void* handle = nullptr;
  bool window = false;
};

// What a rank has heard from its peers outside any call, worst last.
enum class Tidings {
  kNone,
  kLost,   // A connection has closed with no farewell.
  kAlarm,  // A peer is about to abort its GPU's collectives.
};

class Receipts;

// One library's collectives on one device. Communicator has the contracts, and
// has checked the arguments.
class Collectives {
 public:
  Collectives(int rank, int size) : rank_(rank), size_(size) {}
  virtual ~Collectives() = default;

  int rank() const { return rank_; }
  int size() const { return size_; }

  virtual std::string Name() const = 0;
  virtual absl::Status Run(const Collective& call, Stream stream) = 0;
  virtual absl::Status Synchronize(Stream stream) = 0;
  // Waits until the queued collectives have ended and the peers have their
  // data, or until they have failed.
  virtual void Drain() {}
  // Calls NotifyClosing, then lets go of the library. Calls fail from then on.
  virtual void Shut() = 0;

  // For a watchdog, on the host's collectives. Thread-safe, and never wait.
  virtual Tidings Listen() { return Tidings::kNone; }
  virtual void RaiseAlarm() {}
  // Null unless the connections are our own.
  virtual Receipts* receipts() { return nullptr; }

  // The rest is for whoever registers memory, and is thread-safe.

  // The first failure, or OK.
  absl::Status status() const;
  // The live ncclComm_t, which NCCL's log prints; null if there is none.
  virtual void* NcclComm() { return nullptr; }
  // Whether NCCL may bind registered memory to an NVSwitch's multicast group.
  virtual bool MayUseNvls() const { return false; }
  // Registering a window is collective.
  virtual absl::StatusOr<RangeHandle> RegisterRange(void* data, uint64_t bytes,
                                                    bool window);
  // Does nothing once the group is broken or gone: that ends registrations.
  virtual absl::Status DeregisterRange(RangeHandle range);
  // As Communicator::AllGatherBytes.
  absl::StatusOr<std::vector<std::string>> AllGatherBytes(
      std::string_view bytes);

  // Has `notice` called once, before the communicator is destroyed or aborted,
  // and after which this object must not be used; at once if that has passed.
  // After a failure it runs on the watchdog's thread, while GPU work may be
  // stuck: it must not wait for the GPU. It never runs inside another method
  // of this class, and no lock of ours is held.
  void OnClosing(std::function<void()> notice);
  // A place for the registry of this communicator, emptied after the notices.
  // `create` is called if it is empty. Null once closed.
  std::shared_ptr<void> Registry(
      const std::function<std::shared_ptr<void>()>& create);

  // Where AllGatherBytes goes; this object by default.
  void set_host(Collectives* host) { host_ = host; }

 protected:
  // Keeps the first failure, and returns it.
  absl::Status RecordFailure(const absl::Status& failure);
  void NotifyClosing();
  static absl::Status Closed();

 private:
  const int rank_;
  const int size_;
  Collectives* host_ = this;
  std::mutex gather_mutex_;

  mutable std::mutex mutex_;
  absl::Status failure_;
  bool notified_ = false;
  std::vector<std::function<void()>> notices_;
  std::shared_ptr<void> registry_;
};

}  // namespace gpumemd

#endif  // GPUMEMD_CLIENT_WORKER_COLLECTIVES_COLLECTIVES_H_
