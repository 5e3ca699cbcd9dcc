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

// From cudaMalloc or malloc, as a program without gpumemd has it.
absl::StatusOr<std::shared_ptr<void>> AllocatePlain(Device device,
                                                    uint64_t bytes);

// Element i's value, a small whole number that repeats every kPeriod elements.
using Pattern = std::function<int(uint64_t i)>;
inline constexpr uint64_t kPeriod = 251;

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
