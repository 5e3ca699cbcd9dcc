// The tile loop and its replay. docs/resume.md argues why the log is right.

#ifndef GPUMEMD_KERNELS_CUDA_UPDATE_CUH_
#define GPUMEMD_KERNELS_CUDA_UPDATE_CUH_

#include <cstdint>

#include "kernels/cuda/log.cuh"
#include "kernels/cuda/scout.cuh"
#include "kernels/cuda/task.cuh"
#include "kernels/decide.h"

namespace gpumemd::kernels::cuda {

inline constexpr uint32_t kTileWarps = kTileThreads / kWarpThreads;

__device__ __forceinline__ float2 WarpSum(float2 sums) {
  for (uint32_t distance = 1; distance < kWarpThreads; distance *= 2) {
    sums.x += __shfl_xor_sync(kWholeWarp, sums.x, static_cast<int>(distance));
    sums.y += __shfl_xor_sync(kWholeWarp, sums.y, static_cast<int>(distance));
  }
  return sums;
}

// The squares of this warp's weights and updates.
__device__ __forceinline__ float2 WarpSquares(const NewValues& next) {
  float2 sums = {next.weight_squares, 0};
  for (const float update : next.weight.values) {
    sums.y = fmaf(update, update, sums.y);
  }
  return WarpSum(sums);
}

// A persistent grid.
template <typename Pass, bool kLogged>
__global__ void __launch_bounds__(kUpdateThreads, kUpdateBlocksPerSm)
    UpdateKernel(const __grid_constant__ Step step, RedoLog log) {
  // The scout fills the next while some threads still write the last.
  __shared__ Task tasks[3];
  __shared__ float2 warp_squares[3][kTileWarps];

  if (kLogged && IsClosed(step.gate)) return;
  for (uint32_t i = blockIdx.x * kUpdateThreads + threadIdx.x;
       Pass::kWritesWeight && i < step.tensor_count;
       i += gridDim.x * kUpdateThreads) {
    CountStep(step, i);
  }

  const bool is_scout = threadIdx.x >= kTileThreads;
  const uint32_t lane = threadIdx.x % kWarpThreads;
  Scout scout(step, kLogged ? log.done : nullptr);
  if (is_scout) {
    scout.Start();
    scout.Advance(tasks[0]);
  }
  __syncthreads();

  uint32_t slot = 0;
  for (uint32_t turn = 0; step.tile_count > tasks[turn].index;) {
    const Task& task = tasks[turn];
    turn = turn == 2 ? 0 : turn + 1;
    const bool busy = task.decision.active && task.done == 0;
    const bool works = busy && !is_scout;
    NewValues next;
    if (works) {
      WithAccess<kLogged>(task, [&](auto access) {
        Compute<Pass>(task, access, next);
        if constexpr (!kLogged) WriteInPlace<Pass>(task.tensor, access, next);
      });
    }
    if (is_scout) scout.Advance(tasks[turn]);
    if (Pass::kMeasures && works) {
      const float2 sums = WarpSquares(next);
      if (lane == 0) warp_squares[turn][threadIdx.x / kWarpThreads] = sums;
    }
    if (kLogged && works) {
      WriteLog<Pass>(log.writers[blockIdx.x].slots[slot], next);
    }
    __syncthreads();
    if (Pass::kMeasures && busy && is_scout) {
      const float2 sums =
          WarpSum(lane < kTileWarps ? warp_squares[turn][lane] : float2{});
      if (lane == 0) step.tile_sums[task.index] = {sums.x, sums.y};
    }
    if constexpr (kLogged) {
      if (busy && is_scout && lane == 0) {
        MoveCursor(log.writers[blockIdx.x],
                   LogCursor(log.owner, task.index, slot));
        log.done[task.index] = 1;
      }
      slot ^= busy ? 1 : 0;
      __syncthreads();
      if (works) {
        WithAccess<true>(task, [&](auto access) {
          WriteInPlace<Pass>(task.tensor, access, next);
        });
      }
    }
  }

  if constexpr (kLogged) {
    __syncthreads();
    if (is_scout && lane == 0) MoveCursor(log.writers[blockIdx.x], 0);
    UnpinLog(log.writers[blockIdx.x]);
  }
}

// One block per log writer. It serves every rule, since a tensor has only the
// columns that its rule logs.
static __global__ void __launch_bounds__(kTileThreads)
    ReplayKernel(Step step, RedoLog log) {
  __shared__ Task task;
  LogWriter& writer = log.writers[blockIdx.x];
  const uint64_t cursor = writer.cursor;
  const uint32_t index = CursorTile(cursor);
  if (!CursorIsOf(cursor, log.owner) || index >= step.tile_count) return;
  if (threadIdx.x < kWarpThreads) {
    FetchTask(step, index, step.tile_owners[index], 0, task);
  }
  __syncthreads();
  const LogSlot& slot = writer.slots[CursorSlot(cursor)];
  const uint64_t start = TileStart(task.tensor, index);
  const Access<Path::kRagged, false> access = {
      start + QuadStart(),
      static_cast<int32_t>(TileSize(task.tensor, start) - QuadStart())};
  const auto logged = [&](const float* column) {
    return LoadEach(column + QuadStart(), access.count);
  };
  WriteInPlace<PassTraits>(task.tensor, access,
                           {logged(slot.weight), logged(slot.first_moment),
                            logged(slot.second_moment)});
  __syncthreads();
  if (threadIdx.x == 0) {
    log.done[index] = 1;
    MoveCursor(writer, 0);
  }
}

}  // namespace gpumemd::kernels::cuda

#endif  // GPUMEMD_KERNELS_CUDA_UPDATE_CUH_
