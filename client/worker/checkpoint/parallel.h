#ifndef GPUMEMD_CLIENT_WORKER_CHECKPOINT_PARALLEL_H_
#define GPUMEMD_CLIENT_WORKER_CHECKPOINT_PARALLEL_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "client/worker/checkpoint/copier.h"
#include "client/worker/checkpoint/format.h"
#include "gpumemd/snapshot_info.h"

namespace gpumemd::snapshot {

// The cores that this process may use; 16 at most.
size_t MaxThreads();
// Half of those, for work that goes on beside training.
inline size_t BackgroundThreads() { return (MaxThreads() + 1) / 2; }

// Calls `work(thread, item)` for each item below `items`, until one fails.
// Thread 0 is the caller's.
absl::Status InParallel(uint64_t items, size_t threads,
                        absl::FunctionRef<absl::Status(size_t, uint64_t)> work);

// CANCELLED if `progress` says so. It may be empty.
absl::Status Report(const Progress& progress, uint64_t done, uint64_t total);

// A thread's way between a file and a device: two blocks of pinned memory, so
// that it can fill one while the device reads the other.
struct Lane {
  std::unique_ptr<Copier> copier;
  char* block = nullptr;
  char* other_block = nullptr;
};

// Keeps its lanes between runs, since unpinning them can wait for the GPU.
class Lanes {
 public:
  Lanes(Device device, size_t threads, uint64_t block_bytes = kBlockBytes)
      : device_(device), threads_(threads), block_bytes_(block_bytes) {}

  Device device() const { return device_; }

  // Does ahead of need what the first Run would.
  absl::Status Prepare();

  // InParallel with a lane for each thread. `work` returns how many of the
  // `total_bytes` it has moved; `progress` hears of them on the caller's
  // thread. All copies have ended when it returns.
  absl::Status Run(
      uint64_t items, uint64_t total_bytes, const Progress& progress,
      absl::FunctionRef<absl::StatusOr<uint64_t>(Lane&, uint64_t)> work);

 private:
  Device device_;
  size_t threads_;
  uint64_t block_bytes_;
  std::vector<Lane> lanes_;
  Scratch blocks_;
};

}  // namespace gpumemd::snapshot

#endif  // GPUMEMD_CLIENT_WORKER_CHECKPOINT_PARALLEL_H_
