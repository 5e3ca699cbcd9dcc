// The pass over the gradients, and the decision that follows it.

#ifndef GPUMEMD_KERNELS_CUDA_SCAN_CUH_
#define GPUMEMD_KERNELS_CUDA_SCAN_CUH_

#include <cstdint>
#include <cub/block/block_reduce.cuh>

#include "kernels/cuda/quad.cuh"
#include "kernels/decide.h"
#include "kernels/tile.h"

namespace gpumemd::kernels::cuda {

// Small enough that an H100 holds all kMaxNormParts blocks at once.
inline constexpr uint32_t kScanThreads = 128;
inline constexpr uint32_t kScanBlocksPerSm = 8;
inline constexpr uint32_t kDecideThreads = 512;

// This thread's share of the span's squared norm; copies it if asked to.
// Alignment changes how the values are loaded, not the order of the sum.
template <typename Format>
__device__ __forceinline__ double ScanSpan(const GradientSpan& span,
                                           float factor) {
  using Storage = typename Format::Storage;
  constexpr uint32_t kQuads = kTileElements / 4 / kScanThreads;
  const auto* source = static_cast<const Storage*>(span.source);
  auto* copy = static_cast<Storage*>(span.copy);
  const bool aligned = QuadAligned(source) && QuadAligned(copy);
  double sum = 0;
  for (uint64_t tile = 0; tile < span.size; tile += kTileElements) {
    const bool whole = aligned && span.size - tile >= kTileElements;
    const auto start = [&](uint32_t q) {
      return tile + uint64_t{q * kScanThreads + threadIdx.x} * 4;
    };
    const auto rest = [&](uint32_t q) {
      return static_cast<int64_t>(span.size - start(q));
    };
    Quad<Storage> quads[kQuads];
    uint32_t kept[kQuads];
#pragma unroll
    for (uint32_t q = 0; q < kQuads; ++q) {
      quads[q] = whole ? LoadQuad<false>(source + start(q))
                       : LoadEach(source + start(q), rest(q));
      kept[q] = rest(q) > 0 ? QuadMask(span.mask, start(q)) : 0;
    }
    float squares = 0;
#pragma unroll
    for (uint32_t q = 0; q < kQuads; ++q) {
      if (copy != nullptr && whole) {
        StoreQuad<false>(copy + start(q), quads[q]);
      } else if (copy != nullptr) {
        StoreEach(copy + start(q), quads[q], rest(q));
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float value = Format::Widen(quads[q].values[i]) * factor;
        if ((kept[q] >> i & 1) != 0) squares = fmaf(value, value, squares);
      }
    }
    sum += squares;
  }
  return sum;
}

// One block per part of the norm.
static __global__ void __launch_bounds__(kScanThreads, kScanBlocksPerSm)
    ScanKernel(Step step) {
  using Reduce = cub::BlockReduce<double, kScanThreads>;
  __shared__ Reduce::TempStorage storage;
  const auto factor = static_cast<float>(UnscaleFactor(step));
  const uint32_t end = NormPartStart(step, blockIdx.x + 1);
  double sum = 0;
  for (uint32_t tile = NormPartStart(step, blockIdx.x); tile < end;) {
    const GradientSpan span = LocateSpan(step, tile, end);
    WithFormat(span.type, [&](auto format) {
      sum += ScanSpan<decltype(format)>(span, factor);
    });
    tile = span.next_tile;
  }
  sum = Reduce(storage).Sum(sum);
  if (threadIdx.x == 0) step.norm_parts[blockIdx.x] = sum;
}

// One thread per tensor. Every block reaches the same verdict by itself.
static __global__ void __launch_bounds__(kDecideThreads)
    DecideKernel(Step step) {
  using Reduce = cub::BlockReduce<double, kDecideThreads>;
  __shared__ Reduce::TempStorage storage;
  __shared__ Verdict verdict;
  const uint32_t parts = step.max_norm > 0 ? NormParts(step) : 0;
  double sum = 0;
  for (uint32_t i = threadIdx.x; i < parts; i += kDecideThreads) {
    sum += step.norm_parts[i];
  }
  sum = Reduce(storage).Sum(sum);
  if (threadIdx.x == 0) {
    verdict = Judge(step, sum);
    if (blockIdx.x == 0) Report(step, verdict);
  }
  __syncthreads();
  const uint32_t index = blockIdx.x * kDecideThreads + threadIdx.x;
  if (index < step.tensor_count) DecideTensor(step, verdict, index);
}

}  // namespace gpumemd::kernels::cuda

#endif  // GPUMEMD_KERNELS_CUDA_SCAN_CUH_
