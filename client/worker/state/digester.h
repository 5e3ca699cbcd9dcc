#ifndef GPUMEMD_CLIENT_WORKER_STATE_DIGESTER_H_
#define GPUMEMD_CLIENT_WORKER_STATE_DIGESTER_H_

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/worker/backend/backend.h"
#include "client/worker/state/table.h"
#include "gpumemd/device.h"
#include "kernels/digest/digest.h"

namespace gpumemd::state {

// Of host memory that starts at `offset` in its block, on the calling thread.
// The digests of a block's parts add up to the block's.
uint64_t DigestOf(const char* data, uint64_t bytes, uint64_t offset = 0);
// Of blocks that lie at `data` in host memory, on all cores. Null leaves a
// block out.
std::vector<kernels::Sums> SumsOnHost(const Table& table,
                                      std::span<char* const> data);

// The device's work in a commit: it copies the tensors that the program keeps
// outside the pool, and takes the sums of all blocks. Not thread-safe.
class Digester {
 public:
  static absl::StatusOr<Digester> Create(Device device);

  Backend& backend() { return *backend_; }

  // The blocks lie at `data` from now on. Null leaves a block out.
  absl::Status Plan(const Table& table, std::span<char* const> data,
                    Stream stream);

  // Within the device. It costs one launch, and an upload if the list changed.
  absl::Status Copy(std::span<const kernels::CopyTile> ranges, Stream stream);

  // Fills `sums`, one for each block, and then stores `seal_value` in `seal`.
  // For a GPU both must be pinned, and are written in stream order.
  absl::Status Queue(kernels::Sums* sums, uint64_t* seal, uint64_t seal_value,
                     Stream stream);
  // The same, but it waits.
  absl::StatusOr<std::vector<kernels::Sums>> Take(Stream stream);

 private:
  // An array on the GPU.
  struct Array {
    Scratch memory;
    uint64_t capacity = 0;
  };

  Digester(Device device, std::unique_ptr<Backend> backend)
      : device_(device), backend_(std::move(backend)) {}

  absl::Status MakeRoom(Array& array, uint64_t bytes);
  void SumHostBlocks(kernels::Sums* sums) const;
  absl::Status SumGpuBlocks(kernels::Sums* sums, uint64_t* seal,
                            uint64_t seal_value, Stream stream);

  Device device_;
  std::unique_ptr<Backend> backend_;
  size_t blocks_ = 0;
  size_t gpu_blocks_ = 0;  // They come first.
  std::vector<kernels::DigestTile> host_tiles_;
  Array gpu_tiles_;
  size_t gpu_tile_count_ = 0;
  // The running sums, then room for Take's result and its seal.
  Array gpu_sums_;
  std::vector<kernels::CopyTile> ranges_;
  Array copy_tiles_;
  size_t copy_tile_count_ = 0;
};

}  // namespace gpumemd::state

#endif  // GPUMEMD_CLIENT_WORKER_STATE_DIGESTER_H_
