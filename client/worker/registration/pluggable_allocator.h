#ifndef GPUMEMD_CLIENT_WORKER_REGISTRATION_PLUGGABLE_ALLOCATOR_H_
#define GPUMEMD_CLIENT_WORKER_REGISTRATION_PLUGGABLE_ALLOCATOR_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "gpumemd/pool.h"
#include "gpumemd/registration.h"

namespace gpumemd {

// Pools behind the hooks of PyTorch's CUDAPluggableAllocator; c/allocator.h has
// the contracts. Those hooks get no context, so each allocator is a slot with
// functions of its own. It is never destroyed, as PyTorch may free at any time.
// Thread-safe.
class PluggableAllocator {
 public:
  struct Options {
    bool caching = false;
    bool ordered = false;
  };

  struct Hooks {
    void* (*allocate)(size_t bytes, int device, Stream stream);
    void (*free)(void* block, size_t bytes, int device, Stream stream);
    void (*record_stream)(void* block, Stream stream);
    void (*empty_cache)();
  };

  struct Counters {
    uint64_t allocations = 0;
    uint64_t frees = 0;
    uint64_t allocated_bytes = 0;
    uint64_t peak_allocated_bytes = 0;
    uint64_t reserved_bytes = 0;
    uint64_t failures = 0;
    std::string last_failure;
  };

  static absl::StatusOr<PluggableAllocator*> Claim(Options options);
  static void StopFreeing();
  // The slot is free again once its last block is.
  void Release();

  Hooks hooks() const;
  Counters counters();
  absl::StatusOr<Pool> PoolOn(int device);
  void Keep(Registration registration);
  void SetSleepCheck(std::function<absl::Status()> check);

 private:
  enum class State { kFree, kClaimed, kReleased };
  struct Slots;

  // Not inlined, or each slot's hooks would hold a copy.
  [[gnu::noinline]] static PluggableAllocator& At(size_t slot);
  [[gnu::noinline]] void* Allocate(size_t bytes, int device, Stream stream);
  [[gnu::noinline]] void Free(void* block, size_t bytes, int device);
  [[gnu::noinline]] void RecordStream(void* block, Stream stream);
  [[gnu::noinline]] void EmptyCache();

  absl::StatusOr<void*> TryAllocate(size_t bytes, int device, Stream stream);
  std::vector<Pool> Pools();
  // For a failure that no caller can be told of.
  void Complain(const absl::Status& status);
  void VacateIfDone(std::unique_lock<std::mutex> lock);

  std::mutex mutex_;
  State state_ = State::kFree;
  Options options_;
  Counters counters_;
  // Without caching, each block's segment's size.
  std::map<void*, uint64_t> segment_bytes_;
  std::map<int, Pool> pools_;
  std::vector<std::shared_ptr<void>> observations_;
  std::vector<Registration> kept_;
  std::function<absl::Status()> sleep_check_;
};

}  // namespace gpumemd

#endif  // GPUMEMD_CLIENT_WORKER_REGISTRATION_PLUGGABLE_ALLOCATOR_H_
