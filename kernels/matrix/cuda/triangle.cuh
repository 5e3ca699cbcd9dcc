#ifndef GPUMEMD_KERNELS_MATRIX_CUDA_TRIANGLE_CUH_
#define GPUMEMD_KERNELS_MATRIX_CUDA_TRIANGLE_CUH_

#include <cuda_runtime.h>

#include <cstdint>

namespace gpumemd::kernels::matrix {

// The row and column of entry `index` of a lower triangle, counted by rows.
__device__ __forceinline__ uint2 InTriangle(uint32_t index) {
  const auto row = static_cast<uint32_t>((sqrt(8.0 * index + 1) - 1) / 2);
  return {row, index - row * (row + 1) / 2};
}

}  // namespace gpumemd::kernels::matrix

#endif  // GPUMEMD_KERNELS_MATRIX_CUDA_TRIANGLE_CUH_
