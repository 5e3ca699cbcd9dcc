// The tile loop.

#ifndef GPUMEMD_KERNELS_CUDA_UPDATE_CUH_
#define GPUMEMD_KERNELS_CUDA_UPDATE_CUH_

#include <cstdint>

#include "kernels/cuda/scout.cuh"
#include "kernels/cuda/teams.cuh"
#include "kernels/cuda/tile_loop.h"
#include "kernels/decide.h"

namespace gpumemd::kernels::cuda {

__device__ __forceinline__ float2 WarpSum(float2 sums) {
  for (uint32_t distance = 1; distance < kWarpThreads; distance *= 2) {
    sums.x += __shfl_xor_sync(kWholeWarp, sums.x, static_cast<int>(distance));
    sums.y += __shfl_xor_sync(kWholeWarp, sums.y, static_cast<int>(distance));
  }
  return sums;
}

// A persistent grid. A block's team does one tile at a time. One more warp, the
// scout, finds the next tile.
template <typename Pass, typename Team, uint32_t kBlocksPerSm>
__global__ void __launch_bounds__(Team::kThreads + kWarpThreads, kBlocksPerSm)
    UpdateKernel(const __grid_constant__ Step step) {
  constexpr uint32_t kWarps = Team::kThreads / kWarpThreads;
  // The scout fills the next while some threads still write the last.
  __shared__ Task tasks[3];
  __shared__ float2 warp_squares[3][kWarps];

  const Range& range = step.range;
  for (uint32_t i = range.first_tensor + blockIdx.x * blockDim.x + threadIdx.x;
       Pass::kWritesWeight && i < range.end_tensor;
       i += gridDim.x * blockDim.x) {
    CountStep(step, i);
  }

  const bool is_scout = threadIdx.x >= Team::kThreads;
  const uint32_t lane = threadIdx.x % kWarpThreads;
  Scout scout(step);
  if (is_scout) {
    scout.Start();
    scout.Advance(tasks[0]);
  }
  __syncthreads();

  for (uint32_t turn = 0; range.end_tile > tasks[turn].index;) {
    const Task& task = tasks[turn];
    turn = turn == 2 ? 0 : turn + 1;
    const bool busy = task.decision.active;
    if (is_scout) {
      scout.Advance(tasks[turn]);
      if constexpr (Team::kPrefetches) Prefetch<Pass>(step, tasks[turn]);
    } else if (busy) {
      const float2 squares = Team::template Update<Pass>(step, task);
      if constexpr (Pass::kMeasures) {
        const float2 sums = WarpSum(squares);
        if (lane == 0) warp_squares[turn][threadIdx.x / kWarpThreads] = sums;
      }
    }
    __syncthreads();
    if (Pass::kMeasures && busy && is_scout) {
      const float2 sums =
          WarpSum(lane < kWarps ? warp_squares[turn][lane] : float2{});
      if (lane == 0) step.tile_sums[task.index] = {sums.x, sums.y};
    }
  }
}

template <typename Pass, typename Team>
TileLoop TileLoopOf() {
  constexpr uint32_t kBlocksPerSm = Team::template kBlocksPerSm<Pass>;
  return {UpdateKernel<Pass, Team, kBlocksPerSm>, Team::kThreads + kWarpThreads,
          kBlocksPerSm};
}

}  // namespace gpumemd::kernels::cuda

#endif  // GPUMEMD_KERNELS_CUDA_UPDATE_CUH_
