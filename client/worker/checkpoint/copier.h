#ifndef GPUMEMD_CLIENT_WORKER_CHECKPOINT_COPIER_H_
#define GPUMEMD_CLIENT_WORKER_CHECKPOINT_COPIER_H_

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "client/worker/backend/backend.h"
#include "gpumemd/device.h"

namespace gpumemd::snapshot {

// Bulk copies on a stream of its own, between any memory of the host and of one
// device. For one thread at a time.
class Copier {
 public:
  static absl::StatusOr<std::unique_ptr<Copier>> Create(Device device);

  virtual ~Copier() = default;

  // Host memory that the device reaches at full speed.
  virtual absl::StatusOr<Scratch> AllocateOnHost(uint64_t bytes) = 0;
  // Makes host memory so, until the result is destroyed. Thread-safe.
  virtual absl::StatusOr<std::shared_ptr<void>> Pin(char* /*data*/,
                                                    uint64_t /*bytes*/,
                                                    bool /*read_only*/) {
    return nullptr;
  }

  virtual absl::Status Copy(void* to, const void* from, uint64_t bytes) = 0;
  // Later copies wait for the work that is on `stream` now.
  virtual absl::Status Follow(Stream stream) = 0;
  // Waits for the copies.
  virtual absl::Status Wait() = 0;
  // The same without spinning, which is slower to notice their end.
  virtual absl::Status WaitAsleep() { return Wait(); }
  // Whether the device has work left on another stream. Thread-safe.
  virtual bool IsBusy(Stream /*stream*/) { return false; }
  // Until the result is destroyed, nothing that this thread asks of the device
  // can end another thread's capture of a graph.
  virtual std::shared_ptr<void> SpareCaptures() { return nullptr; }
};

// RESOURCE_EXHAUSTED if taking that much host memory would call for the
// kernel's killer, on the node or in this process's cgroup.
absl::Status CheckHostRoom(uint64_t bytes);

// Anonymous memory with its pages present, if CheckHostRoom allows it.
absl::StatusOr<Scratch> AllocatePages(uint64_t bytes);

absl::StatusOr<std::unique_ptr<Copier>> MakeCudaCopier(int ordinal);

}  // namespace gpumemd::snapshot

#endif  // GPUMEMD_CLIENT_WORKER_CHECKPOINT_COPIER_H_
