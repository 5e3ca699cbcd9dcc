// The two ways in which a block's threads share a tile. Each takes the fastest
// path that the tile allows, and every path gives the same bits.

#ifndef GPUMEMD_KERNELS_CUDA_TEAMS_CUH_
#define GPUMEMD_KERNELS_CUDA_TEAMS_CUH_

#include <cstdint>

#include "kernels/cuda/task.cuh"

namespace gpumemd::kernels::cuda {

// Whether the tile has its full size, and can be moved in quads.
__device__ __forceinline__ bool IsWhole(const Task& task, uint32_t size) {
  return size == kTileElements && task.tensor.aligned &&
         QuadAligned(task.gradient, task.tensor.gradient_type);
}

// One quad for each thread, which suits state of 4 bytes.
struct QuadTeam {
  static constexpr uint32_t kThreads = kTileElements / 4;
  // One block alone leaves memory idle while it waits at its barrier.
  static constexpr uint32_t kBlocksPerSm = 2;
  static constexpr bool kPrefetches = false;

  template <typename Pass>
  static __device__ __forceinline__ float2 Update(const Step& step,
                                                  const Task& task) {
    const uint64_t start = TileStart(task.tensor, task.index);
    const uint32_t size = TileSize(task.tensor, start);
    const auto update = [&]<Form kForm, typename Access>() {
      return UpdateElements<Pass, ExactMath>(
          task, ColumnsOf<Pass, kForm, false>(step, task),
          Access::Of(start, size, threadIdx.x));
    };
    if (!IsWhole(task, size)) {
      return update.template operator()<Form::kAny, RaggedQuad>();
    }
    if (task.tensor.form == Form::kPlain) {
      return update.template operator()<Form::kPlain, WholeQuad>();
    }
    return update.template operator()<Form::kAny, WholeQuad>();
  }
};

// Sixteen elements for each thread. Passes that move few bytes an element need
// that many to keep enough loads under way.
struct WideTeam {
  static constexpr uint32_t kThreads = kTileElements / 16;
  static constexpr uint32_t kBlocksPerSm = 4;
  // They compute for so long that memory would otherwise idle.
  static constexpr bool kPrefetches = true;

  template <typename Pass>
  static __device__ __forceinline__ float2 Update(const Step& step,
                                                  const Task& task) {
    static_assert(!Pass::kMeasures);
    const uint64_t start = TileStart(task.tensor, task.index);
    const uint32_t size = TileSize(task.tensor, start);
    const auto update = [&]<Form kForm, typename Access>(uint32_t thread) {
      return UpdateElements<Pass, QuickMath>(
          task, ColumnsOf<Pass, kForm, true>(step, task),
          Access::Of(start, size, thread));
    };
    const Form form = task.tensor.form;
    if (IsWhole(task, size)) {
      if constexpr (Pass::kUsesWorkspace) {
        if (form != Form::kAny) {
          return update.template operator()<Form::kUnscaled, Access<4, 4>>(
              threadIdx.x);
        }
      } else if (form == Form::kCompactBFloat16 &&
                 reinterpret_cast<uintptr_t>(task.gradient) % 16 == 0) {
        return update.template operator()<Form::kCompactBFloat16, Access<8, 2>>(
            threadIdx.x);
      } else if (form == Form::kCompactBFloat16 || form == Form::kCompact) {
        return update.template operator()<Form::kCompact, Access<4, 4>>(
            threadIdx.x);
      }
    }
#pragma unroll 1
    for (uint32_t first = 0; first * 4 < size; first += kThreads) {
      update.template operator()<Form::kAny, RaggedQuad>(first + threadIdx.x);
    }
    return {};
  }
};

}  // namespace gpumemd::kernels::cuda

#endif  // GPUMEMD_KERNELS_CUDA_TEAMS_CUH_
