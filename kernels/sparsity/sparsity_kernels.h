#ifndef GPUMEMD_KERNELS_SPARSITY_SPARSITY_KERNELS_H_
#define GPUMEMD_KERNELS_SPARSITY_SPARSITY_KERNELS_H_

#include <cstdint>
#include <span>

#include "absl/status/status.h"
#include "kernels/sparsity/exchange.h"
#include "kernels/sparsity/jobs.h"

struct CUstream_st;

namespace gpumemd::kernels::sparsity {

// The host's kernels. Each is done when it returns.
struct CpuKernels {
  // Writes the whole mask, which is a whole number of 32-bit words.
  absl::Status Mask(const MaskJob& job) const;
  absl::Status Run(const Job& job) const;
  absl::Status Apply(std::span<const Masked> tensors) const;
  // Plays `count` rounds, numbered from `first`.
  absl::Status Play(const Exchange& exchange, uint64_t first,
                    uint64_t count) const;
};

// The same on a GPU, queued on a stream.
struct CudaKernels {
  int ordinal;
  CUstream_st* stream;

  absl::Status Mask(const MaskJob& job) const;
  absl::Status Run(const Job& job) const;
  absl::Status Apply(std::span<const Masked> tensors) const;
  absl::Status Play(const Exchange& exchange, uint64_t first,
                    uint64_t count) const;
};

}  // namespace gpumemd::kernels::sparsity

#endif  // GPUMEMD_KERNELS_SPARSITY_SPARSITY_KERNELS_H_
