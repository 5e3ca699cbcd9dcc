#ifndef GPUMEMD_CLIENT_BENCH_BUFFER_H_
#define GPUMEMD_CLIENT_BENCH_BUFFER_H_

#include <cstdint>
#include <functional>
#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "gpumemd/device.h"
#include "gpumemd/tensor.h"

namespace gpumemd::bench {

// Makes a GPU this thread's.
absl::Status UseDevice(Device device);

// Whether one GPU can address the memory of another.
absl::StatusOr<bool> CanAccessPeer(Device from, Device to);

// Whether a GPU's kernels may read and write the pool memory at `data`.
absl::StatusOr<bool> MayReadAndWrite(Device gpu, const void* data);

// Has `device` make the copy. It returns when that is done, and does not wait
// for the work on any stream.
absl::Status Copy(Device device, void* to, const void* from, uint64_t bytes);

// From cudaMalloc or malloc, as a program without gpumemd has it.
absl::StatusOr<std::shared_ptr<void>> AllocatePlain(Device device,
                                                    uint64_t bytes);

// Element i's value, a whole number that the dtype holds exactly. It repeats
// every kPeriod elements.
using Pattern = std::function<int(uint64_t i)>;
inline constexpr uint64_t kPeriod = 251;

// It is written and read with Copy.
struct Buffer {
  absl::Status Fill(const Pattern& pattern) const;
  absl::StatusOr<uint64_t> CountWrong(const Pattern& pattern) const;

  Device device;
  DType dtype;
  char* data;
  uint64_t count;
};

}  // namespace gpumemd::bench

#endif  // GPUMEMD_CLIENT_BENCH_BUFFER_H_
