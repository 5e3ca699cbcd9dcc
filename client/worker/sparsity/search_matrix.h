// A matrix as the channel search sees it.

#ifndef GPUMEMD_CLIENT_WORKER_SPARSITY_SEARCH_MATRIX_H_
#define GPUMEMD_CLIENT_WORKER_SPARSITY_SEARCH_MATRIX_H_

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"

namespace gpumemd::sparsity::internal {

struct SearchMatrix {
  // Magnitudes rounded to 8 bits, a column at a time, `pitch` apart.
  std::vector<uint8_t> bytes;
  uint32_t pitch = 0;
  // The root of the sum of the rows' variances, in those units.
  double spread = 0;
  // Of the original values: the sum of each row's larger half.
  double bound = 0;
};

// `matrix` is row-major, and `columns` is a positive multiple of 4.
absl::StatusOr<SearchMatrix> PrepareSearch(std::span<const float> matrix,
                                           uint64_t columns);

// The magnitude that 2:4 keeps with the columns in this order.
double KeptMagnitude(std::span<const float> matrix,
                     std::span<const int64_t> order);

}  // namespace gpumemd::sparsity::internal

#endif  // GPUMEMD_CLIENT_WORKER_SPARSITY_SEARCH_MATRIX_H_
