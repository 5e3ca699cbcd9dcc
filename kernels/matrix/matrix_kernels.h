// What Muon's iteration needs besides products, on batches of matrices.

#ifndef GPUMEMD_KERNELS_MATRIX_MATRIX_KERNELS_H_
#define GPUMEMD_KERNELS_MATRIX_MATRIX_KERNELS_H_

#include <cstdint>

#include "absl/status/status.h"
#include "kernels/kernels.h"

namespace gpumemd::kernels::matrix {

// Row-major matrices of one shape. The elements are float16 on a GPU and
// float32 on the CPU, and each matrix is aligned to 16 bytes.
struct Batch {
  void* data;
  uint32_t count;
  uint32_t rows;
  uint32_t columns;
  uint32_t leading;  // The elements from one row to the next.
  uint64_t stride;   // The elements from one matrix to the next.
};

// Scales each matrix to have the Frobenius norm `target`. One whose norm is
// below `least_norm` is scaled as if it had that norm. The rows have no gaps.
// On a GPU the elements are bfloat16 before, and float16 after.
struct Normalization {
  static constexpr uint32_t kParts = 256;

  Batch matrices;
  float target;
  float least_norm;
  double* scratch;  // kParts for each matrix.
};

// Makes square matrices symmetric. Both triangles become the lower one of
// matrices + factor * addend + diagonal * I.
struct Mirroring {
  Batch matrices;
  const void* addend;  // Optional, and laid out as `matrices`.
  float factor;
  float diagonal;
};

void Normalize(const Normalization& job);
void Mirror(const Mirroring& job);

#if GPUMEMD_HAS_CUDA
// The operands of the square blocks on and below the diagonal of a product.
struct TriangleOperand {
  void* data;
  // In bytes: from matrix to matrix, and from block to block of the result.
  uint64_t stride;
  uint64_t row_step;
  uint64_t column_step;
};

// `addresses` receives three lists, each with one address for every such block.
struct TriangleListing {
  TriangleOperand operands[3];
  uint32_t count;
  uint32_t blocks_across;
  void** addresses;
};

// A product that is known to be symmetric: scale * left * right', or if `tall`
// scale * left' * right, plus the other terms of `result`. The factors have one
// shape, and their `leading` is a multiple of 8.
struct SymmetricProduct {
  Mirroring result;
  Batch left;
  Batch right;
  bool tall;
  float scale;
  // Starts at the last matrix, which the product before may have left in cache.
  bool backwards;
};

inline constexpr uint32_t kHopperTileSide = 128;

// For compute capability 9.0, and only in a build that has CUTLASS.
absl::Status MultiplyOnHopper(int ordinal, const SymmetricProduct& job,
                              uint32_t multiprocessors, Stream stream);
absl::Status Normalize(int ordinal, const Normalization& job, Stream stream);
absl::Status Mirror(int ordinal, const Mirroring& job, Stream stream);
absl::Status ListTriangle(int ordinal, const TriangleListing& job,
                          Stream stream);
#endif

}  // namespace gpumemd::kernels::matrix

#endif  // GPUMEMD_KERNELS_MATRIX_MATRIX_KERNELS_H_
