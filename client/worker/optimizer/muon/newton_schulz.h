// Newton-Schulz iteration, which brings a matrix's singular values close to 1.

#ifndef GPUMEMD_CLIENT_WORKER_OPTIMIZER_MUON_NEWTON_SCHULZ_H_
#define GPUMEMD_CLIENT_WORKER_OPTIMIZER_MUON_NEWTON_SCHULZ_H_

#include <cstdint>

#include "absl/status/status.h"
#include "client/worker/optimizer/muon/matrix_math.h"
#include "gpumemd/fused_optimizer.h"

namespace gpumemd::muon {

// The elements from one matrix of `size` elements to the next.
inline uint64_t StrideOf(uint64_t size) { return (size + 127) / 128 * 128; }

// The elements of `squares` that each matrix of this shape needs.
uint64_t SquareElements(uint32_t rows, uint32_t columns);

struct Orthogonalization {
  Batch matrices;  // They hold the input, and then the result.
  void* spare;     // Room for another such batch.
  void* squares;
  NewtonSchulz iteration;
  float least_norm;
};

// Returns whether the result lies in `spare` instead.
absl::StatusOr<bool> Orthogonalize(MatrixMath& math,
                                   const Orthogonalization& job);

}  // namespace gpumemd::muon

#endif  // GPUMEMD_CLIENT_WORKER_OPTIMIZER_MUON_NEWTON_SCHULZ_H_
