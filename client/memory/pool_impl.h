#ifndef GPUMEMD_CLIENT_MEMORY_POOL_IMPL_H_
#define GPUMEMD_CLIENT_MEMORY_POOL_IMPL_H_

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/memory/caching_allocator.h"
#include "client/memory/catalog.h"
#include "client/memory/connection.h"
#include "client/memory/custody.h"
#include "client/memory/segment_table.h"
#include "gpumemd/pool.h"
#include "gpumemd/v1/memory_service.pb.h"

namespace gpumemd {

// A lease's state in this process. Destroying it unmaps the pool; whoever made
// it then ends the lease.
class Pool::Impl : public std::enable_shared_from_this<Impl> {
 public:
  struct Terms {
    std::string name;
    Device device = Device::Host();
    uint64_t lease = 0;
    bool writer = false;
    bool adopt = false;
    uint64_t room_ahead = 0;
    std::map<std::string, std::string> labels;
    std::string suspect;
  };

  Impl(Connection& connection, LocalDevice& device, Terms terms);

  // Maps what OpenPool returned, and wakes the lease if it sleeps.
  absl::Status Attach(const v1::Contents& contents);

  // Unmaps the pool if a nudge after the last was about its sleep.
  absl::Status ConsentIfAsked(uint64_t nudges);
  // Whether it sleeps because of ConsentIfAsked.
  bool consented() const { return consented_; }
  // Waits up to a second for the pool's wake, and maps it. With `heed_others`,
  // only until another of this process's pools is asked to sleep.
  absl::Status AwaitWake(bool heed_others);
  absl::Status StillAsleep() const;

  // The daemon's id of the lease, which Reopen changes.
  uint64_t lease() const { return segments_.lease(); }

  // For custody.h, which has the contracts.
  absl::Status ChangeSettings(v1::KeepPoolRequest request);
  absl::Status TakeCustody(v1::KeepPoolRequest request);
  // For a pool that no daemon has yet.
  void TakeCustody(v1::Pool settings);
  bool ahead() const { return untold_ || segments_.ahead(); }
  absl::StatusOr<Standing> AskStanding();
  absl::Status Undelete();
  // The request for a lease in place of a lost one, and what takes the answer.
  v1::OpenPoolRequest RequestToReopen();
  void Reopen(uint64_t lease) { segments_.SetLease(lease); }
  absl::Status HandBack();

 private:
  friend class Pool;
  using Lock = std::unique_lock<std::mutex>;

  // What a writer knows of its readers' requests. It has a mutex of its own,
  // because `mutex_` is held through slow calls to the daemon.
  struct Requests {
    struct Request {
      uint64_t value = 0;
      absl::Time end;
    };

    std::mutex mutex;
    std::vector<Request> known;
    uint64_t nudges_seen = 0;
    absl::Time nudge_time;
    // When to ask again without a nudge, after a call that failed.
    absl::Time retry_time = absl::InfiniteFuture();
  };

  // Refuses a forked child, in which the mutex may be held for ever.
  absl::StatusOr<Lock> Acquire();
  // That this process may add memory to the pool now.
  absl::Status CheckWritable() const;
  absl::Status Publish(bool stop_writing);

  // Asks the daemon if it has nudged. Needs `requests_.mutex`.
  void RefreshRequests();

  // These need `mutex_`.
  absl::Status Absorb(const v1::Contents& contents);
  // Catches up with the daemon. Returns whether a sleep is requested.
  absl::StatusOr<bool> Update();
  absl::Status Create(Catalog::Layout layout);
  // Has the daemon create these tensors, whose segments have our ids.
  absl::Status Tell(v1::CreateTensorsRequest request);
  absl::Status Keep(v1::KeepPoolRequest request);
  void NoteLost();
  absl::Status DeleteFreedSegments();
  absl::StatusOr<TransferStats> Suspend(v1::SuspendLeaseRequest request);
  absl::StatusOr<TransferStats> Wake();
  absl::Status Remap(const v1::ResumeLeaseResponse& resumed);

  Connection& connection_;
  LocalDevice& device_;
  const Terms terms_;
  std::atomic<bool> writer_;
  std::atomic<bool> asleep_ = false;
  std::atomic<bool> consented_ = false;
  std::atomic<uint64_t> nudges_seen_ = 0;
  SegmentTable segments_;
  CachingAllocator allocator_;
  Requests requests_;

  std::mutex mutex_;
  Catalog catalog_;
  // The ids of what AllocateSegment gave out, by address.
  std::map<void*, uint64_t> whole_segments_;
  std::vector<uint64_t> freed_segments_;
  uint64_t cursor_ = 0;
  uint64_t version_ = 0;
  // Whether a call whose outcome is unknown may have changed the pool.
  bool in_doubt_ = false;

  // These three are for custody. The daemon is known to have the catalog's
  // first `told_` entries, which are those up to `cursor_`.
  v1::Pool settings_;
  size_t told_ = 0;
  std::atomic<bool> untold_ = false;  // There may be others.
};

}  // namespace gpumemd

#endif  // GPUMEMD_CLIENT_MEMORY_POOL_IMPL_H_
