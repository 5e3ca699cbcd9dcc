#ifndef GPUMEMD_POOL_H_
#define GPUMEMD_POOL_H_

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "gpumemd/device.h"
#include "gpumemd/tensor.h"

namespace gpumemd {

struct AllocatorStats {
  uint64_t allocated_bytes = 0;  // In blocks that callers hold.
  uint64_t reserved_bytes = 0;   // In the segments that back the allocator.
  uint64_t segments = 0;
};

// This process's lease on a pool. Copies share it, and it ends when the last
// Pool and Tensor are gone or when the process ends. Thread-safe.
class Pool {
 public:
  class Impl;
  explicit Pool(std::shared_ptr<Impl> impl);

  const std::string& name() const;
  Device device() const;

  // Finds each tensor or creates it, filled with zeros, and returns them in
  // the order asked. Either all missing tensors are created or none is; they
  // are packed in that order into as few segments as will hold them. Makes no
  // call to the daemon if all exist.
  //
  //   FAILED_PRECONDITION  One exists with another dtype, shape or strides.
  //   RESOURCE_EXHAUSTED   The quota or the device is full.
  absl::StatusOr<std::vector<Tensor>> GetOrCreateTensors(
      std::span<const TensorSpec> specs);
  absl::StatusOr<Tensor> GetOrCreateTensor(const TensorSpec& spec);

  // NOT_FOUND if the pool has no tensor of that name.
  absl::StatusOr<Tensor> FindTensor(std::string_view name);
  // Every tensor, in order of creation.
  absl::StatusOr<std::vector<Tensor>> ListTensors();

  // Unnamed memory from the caching allocator, aligned to 512 bytes and not
  // zeroed. It lasts until Free or the end of the lease. Calls the daemon only
  // when no cached block fits.
  absl::StatusOr<void*> Allocate(uint64_t bytes, Stream stream = nullptr);
  // The block may be reused at once on the stream it was allocated for, and
  // elsewhere only after the work queued on that stream has ended.
  absl::Status Free(void* block);
  // Tells the allocator that `stream` uses the block too, so that reuse also
  // waits for the work queued there at the time of Free.
  absl::Status RecordStream(void* block, Stream stream);
  // Returns wholly unused segments to the daemon.
  absl::Status Trim();
  AllocatorStats Stats() const;

  // Frees the pool's name at once. Tensors in hand stay valid, and the memory
  // goes with the last lease.
  absl::Status Delete();

 private:
  std::shared_ptr<Impl> impl_;
};

}  // namespace gpumemd

#endif  // GPUMEMD_POOL_H_
