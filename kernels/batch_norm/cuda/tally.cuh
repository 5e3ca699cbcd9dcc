// From each thread's running sums to a block's partials, in a fixed order.

#ifndef GPUMEMD_KERNELS_BATCH_NORM_CUDA_TALLY_CUH_
#define GPUMEMD_KERNELS_BATCH_NORM_CUDA_TALLY_CUH_

#include <cstdint>

#include "kernels/batch_norm/batch_norm.h"
#include "kernels/batch_norm/cuda/walk.cuh"

namespace gpumemd::kernels::batch_norm {

constexpr uint32_t kWholeWarp = 0xffffffff;

// A Partial for each element of a vector: Welford's moments, or two sums.
template <int kWidth, bool kMoments>
struct Tally {
  float first[kWidth];
  float second[kWidth];
  float count;
};

// Adds up part(0) to part(parts - 1). Moments take two passes, and one
// division.
template <bool kMoments, typename Part>
__device__ __forceinline__ Partial AddUp(int parts, Part part) {
  Partial total = {};
  if constexpr (kMoments) {
    const float origin = part(0).first;
#pragma unroll 8
    for (int i = 0; i < parts; ++i) {
      const Partial each = part(i);
      total.count += each.count;
      total.first += each.count * (each.first - origin);
    }
    total.first = total.count > 0 ? origin + total.first / total.count : 0;
  }
#pragma unroll 8
  for (int i = 0; i < parts; ++i) {
    const Partial each = part(i);
    total.second += each.second;
    if constexpr (kMoments) {
      const float delta = each.first - total.first;
      total.second += each.count * delta * delta;
    } else {
      total.first += each.first;
    }
  }
  return total;
}

// Writes the block's sums to partials[channel][part][column of the channel].
template <int kWidth, bool kMoments>
__device__ __forceinline__ void Publish(const Tally<kWidth, kMoments>& tally,
                                        const Walk& walk, Partial* partials) {
  __shared__ Tally<kWidth, kMoments> of_thread[kThreads];
  const auto element = [](const Tally<kWidth, kMoments>& of, int i) {
    return Partial{of.count, of.first[i], of.second[i]};
  };
  const auto thread = static_cast<int>(threadIdx.x);
  if (walk.by_columns) {
    of_thread[thread] = tally;
    __syncthreads();
    const int columns = walk.lanes * kWidth;
    const int64_t column = int64_t{blockIdx.x} * columns + thread;
    if (thread >= columns || column >= walk.row * kWidth) return;
    const auto [channel, of_channel] = walk.Locate(column);
    partials[(channel * walk.parts + blockIdx.y) * walk.columns_per_channel +
             of_channel] = AddUp<kMoments>(kThreads / walk.lanes, [&](int i) {
      return element(of_thread[i * walk.lanes + thread / kWidth],
                     thread % kWidth);
    });
    return;
  }

  // The block has one channel. Its threads form a square, summed by rows.
  constexpr int kSide = 16;
  static_assert(kSide * kSide == kThreads);
  __shared__ Partial folded[kThreads];
  __shared__ Partial of_row[kSide];
  folded[thread] =
      AddUp<kMoments>(kWidth, [&](int i) { return element(tally, i); });
  __syncthreads();
  if (thread < kSide) {
    of_row[thread] = AddUp<kMoments>(
        kSide, [&](int i) { return folded[i * kSide + thread]; });
  }
  __syncthreads();
  if (thread == 0) {
    partials[blockIdx.x * walk.parts + blockIdx.y] =
        AddUp<kMoments>(kSide, [&](int i) { return of_row[i]; });
  }
}

}  // namespace gpumemd::kernels::batch_norm

#endif  // GPUMEMD_KERNELS_BATCH_NORM_CUDA_TALLY_CUH_
