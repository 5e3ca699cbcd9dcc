// out = a * x + b * y over lists of tensors.

#ifndef GPUMEMD_KERNELS_CUDA_AXPBY_CUH_
#define GPUMEMD_KERNELS_CUDA_AXPBY_CUH_

#include <cstdint>

#include "kernels/axpby.h"
#include "kernels/cuda/access.cuh"
#include "kernels/tile.h"

namespace gpumemd::kernels::cuda {

inline constexpr uint32_t kAxpbyThreads = 128;
inline constexpr uint32_t kAxpbyBlocksPerSm = 8;

// This thread's quads of one tile. Returns whether all its results are finite.
template <typename Access>
__device__ __forceinline__ bool AxpbyTile(const AxpbyOperands& operands,
                                          float a, float b, uint64_t start,
                                          uint32_t size) {
  constexpr uint32_t kQuads = kTileElements / 4 / kAxpbyThreads;
  const auto access = [&](uint32_t q) {
    return Access::Of(start, size, q * kAxpbyThreads + threadIdx.x);
  };
  // With no scales, so that the compiler drops the code for them.
  const auto plain = [](const Column& column) {
    return Column{column.data, nullptr, column.type};
  };
  typename Access::Loaded x[kQuads];
  typename Access::Loaded y[kQuads];
#pragma unroll
  for (uint32_t q = 0; q < kQuads; ++q) {
    x[q] = access(q).Load(plain(operands.x));
    y[q] = access(q).Load(plain(operands.y));
  }
  bool finite = true;
#pragma unroll
  for (uint32_t q = 0; q < kQuads; ++q) {
    Quad<float> quad = access(q).Widen(plain(operands.x), x[q]);
    const Quad<float> added = access(q).Widen(plain(operands.y), y[q]);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      quad.values[i] *= a;
      if (operands.y.data != nullptr) quad.values[i] += b * added.values[i];
      finite = finite && (IsFinite(quad.values[i]) || i >= access(q).count);
    }
    access(q).Store(plain(operands.out), quad);
  }
  return finite;
}

static __global__ void __launch_bounds__(kAxpbyThreads, kAxpbyBlocksPerSm)
    AxpbyKernel(const __grid_constant__ Step sizes, AxpbyInput input) {
  const float a = FactorOfX(input);
  if (input.norm != nullptr && a == 1) return;
  const auto b = static_cast<float>(input.b);
  bool finite = true;
  for (uint32_t tile = blockIdx.x; tile < sizes.tile_count; tile += gridDim.x) {
    const uint32_t owner = sizes.tile_owners[tile];
    const AxpbyOperands operands = input.operands[owner];
    if (operands.x.data == nullptr) continue;
    const uint64_t start = TileStart(sizes.tensors[owner], tile);
    const uint32_t size = TileSize(sizes.tensors[owner], start);
    const auto aligned = [](const Column& column) {
      return QuadAligned(column.data, column.type);
    };
    if (size == kTileElements && aligned(operands.x) && aligned(operands.y) &&
        aligned(operands.out)) {
      finite &= AxpbyTile<WholeQuad>(operands, a, b, start, size);
    } else {
      finite &= AxpbyTile<RaggedQuad>(operands, a, b, start, size);
    }
  }
  if (!finite && input.overflow != nullptr) *input.overflow = 1;
}

}  // namespace gpumemd::kernels::cuda

#endif  // GPUMEMD_KERNELS_CUDA_AXPBY_CUH_
