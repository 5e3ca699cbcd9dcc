// The warp that finds a block's tiles.

#ifndef GPUMEMD_KERNELS_CUDA_SCOUT_CUH_
#define GPUMEMD_KERNELS_CUDA_SCOUT_CUH_

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/task.cuh"

namespace gpumemd::kernels::cuda {

// Fills `task` for tile `index`, whose tensor is `owner`. A whole warp calls
// it.
__device__ __forceinline__ void FetchTask(const Step& step, uint32_t index,
                                          uint32_t owner, Task& task) {
  constexpr uint32_t kWord = sizeof(uint64_t);
  constexpr uint32_t kWords = offsetof(Task, index) / kWord;
  constexpr uint32_t kRounds = (kWords + kWarpThreads - 1) / kWarpThreads;
  const uint32_t lane = threadIdx.x % kWarpThreads;
  const auto bytes = [](const void* p) { return static_cast<const char*>(p); };
  uint64_t words[kRounds];
#pragma unroll
  for (uint32_t round = 0; round < kRounds; ++round) {
    const uint32_t at = (round * kWarpThreads + lane) * kWord;
    const char* source =
        bytes(step.inputs + owner) + offsetof(TensorInput, gradient);
    if (at < offsetof(Task, decision)) {
      source = bytes(step.tensors + owner) + at;
    } else if (at < offsetof(Task, gradient)) {
      source = bytes(step.decisions + owner) + (at - offsetof(Task, decision));
    }
    words[round] = *reinterpret_cast<const uint64_t*>(source);
  }
#pragma unroll
  for (uint32_t round = 0; round < kRounds; ++round) {
    const uint32_t at = (round * kWarpThreads + lane) * kWord;
    if (at >= offsetof(Task, index)) continue;
    memcpy(__builtin_assume_aligned(reinterpret_cast<char*>(&task) + at, kWord),
           &words[round], kWord);
  }
  if (lane == 0) task.index = index;
}

// Has the L2 cache fetch what a pass will read of the tile. A whole warp calls
// it, after FetchTask.
template <typename Pass>
__device__ __forceinline__ void Prefetch(const Step& step, const Task& task) {
  __syncwarp();
  if (task.index >= step.range.end_tile || !task.decision.active) return;
  const uint64_t start = TileStart(task.tensor, task.index);
  const uint32_t size = TileSize(task.tensor, start);
  const auto fetch = [&](bool wanted, const Column& column) {
    if (!wanted || column.data == nullptr) return;
    constexpr uint32_t kLine = 128;
    const uint32_t each = ElementBytes(column);
    const char* first = static_cast<const char*>(column.data) + start * each;
    for (uint32_t at = threadIdx.x % kWarpThreads * kLine; at < size * each;
         at += kWarpThreads * kLine) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(first + at));
    }
  };
  const Columns columns = ColumnsOf<Pass, Form::kAny, true>(step, task);
  fetch(Pass::kReadsWeight, columns.weight);
  fetch(Pass::kReadsWeight, columns.master);
  fetch(Pass::kReadsGradient, columns.gradient);
  fetch(Pass::kHasFirstMoment, columns.first_moment);
  fetch(Pass::kHasSecondMoment, columns.second_moment);
  fetch(Pass::kReadsExtra, columns.extra);
}

// Blocks draw tiles by ticket, since SMs differ in speed. The ticket, the
// tile's owner and the owner's entry depend on one another, so each is fetched
// a turn before the next, and the three waits overlap.
class Scout {
 public:
  __device__ explicit Scout(const Step& step) : step_(step) {}

  __device__ void Start() {
    drawn_ = step_.range.first_tile + blockIdx.x + gridDim.x;
    Peek(step_.range.first_tile + blockIdx.x);
  }

  __device__ void Advance(Task& task) {
    const uint32_t index = index_;
    const uint32_t owner = owner_;
    Peek(__shfl_sync(kWholeWarp, drawn_, 0));
    const bool leads = threadIdx.x % kWarpThreads == 0;
    const Range& range = step_.range;
    if (index >= range.end_tile) {
      if (leads) task.index = index;
      return;
    }
    // One ticket is drawn per tile, so the counter wraps back to 0.
    const uint32_t ticket =
        leads ? atomicInc(step_.ticket, range.end_tile - range.first_tile - 1)
              : 0;
    FetchTask(step_, index, owner, task);
    drawn_ = range.first_tile + ticket + 2 * gridDim.x;
  }

 private:
  __device__ void Peek(uint32_t index) {
    index_ = index;
    if (index >= step_.range.end_tile) return;
    owner_ = __ldg(step_.tile_owners + index);
  }

  const Step& step_;
  uint32_t drawn_ = 0;
  uint32_t index_ = 0;
  uint32_t owner_ = 0;
};

}  // namespace gpumemd::kernels::cuda

#endif  // GPUMEMD_KERNELS_CUDA_SCOUT_CUH_
