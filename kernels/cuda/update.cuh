// The tile loop and its replay. docs/resume.md argues why the log is right.

#ifndef GPUMEMD_KERNELS_CUDA_UPDATE_CUH_
#define GPUMEMD_KERNELS_CUDA_UPDATE_CUH_

#include <cstdint>

#include "kernels/cuda/log.cuh"
#include "kernels/cuda/task.cuh"
#include "kernels/decide.h"

namespace gpumemd::kernels::cuda {

// Finds a block's tiles. Blocks draw them by ticket, since SMs differ in speed.
// The ticket, the tile's owner and the owner's entry depend on one another, so
// each is fetched a turn before the next, and the three waits overlap.
class Scout {
 public:
  __device__ Scout(const Step& step, const uint8_t* done)
      : step_(step), done_(done) {}

  __device__ void Start() {
    drawn_ = blockIdx.x + gridDim.x;
    Peek(blockIdx.x);
  }

  __device__ void Advance(Task& task) {
    const uint32_t index = index_;
    const uint32_t owner = owner_;
    const uint32_t is_done = is_done_;
    Peek(drawn_);
    if (index >= step_.tile_count) {
      task.index = index;
      return;
    }
    // One ticket is drawn per tile, so the counter wraps back to 0.
    const uint32_t ticket = atomicInc(step_.ticket, step_.tile_count - 1);
    task = MakeTask(step_, index, owner);
    if (is_done != 0) task.tile.size = 0;
    drawn_ = ticket + 2 * gridDim.x;
  }

 private:
  __device__ void Peek(uint32_t index) {
    index_ = index;
    if (index >= step_.tile_count) return;
    owner_ = __ldg(step_.tile_owners + index);
    if (done_ != nullptr) is_done_ = __ldcg(done_ + index);
  }

  const Step& step_;
  const uint8_t* done_;
  uint32_t drawn_ = 0;
  uint32_t index_ = 0;
  uint32_t owner_ = 0;
  uint32_t is_done_ = 0;
};

// A persistent grid.
template <bool kLogged>
__global__ void __launch_bounds__(kUpdateThreads, kUpdateBlocksPerSm)
    UpdateKernel(const __grid_constant__ Step step, RedoLog log) {
  // The scout fills the next while some threads still write the last.
  __shared__ Task tasks[3];

  for (uint32_t i = blockIdx.x * kUpdateThreads + threadIdx.x;
       i < step.tensor_count; i += gridDim.x * kUpdateThreads) {
    CountStep(step, i);
  }

  const bool is_scout = threadIdx.x == kTileThreads;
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
    const bool busy = task.tile.size != 0;
    const bool works = busy && threadIdx.x < kTileThreads;
    NewValues next;
    if (works) Compute<kLogged>(task, next);
    if (is_scout) scout.Advance(tasks[turn]);
    if constexpr (kLogged) {
      LogWriter& writer = log.writers[blockIdx.x];
      if (works) WriteLog(writer.slots[slot], next);
      __syncthreads();
      if (busy && is_scout) {
        MoveCursor(writer, LogCursor(log.owner, task.index, slot));
        log.done[task.index] = 1;
      }
      slot ^= busy ? 1 : 0;
      __syncthreads();
      if (works) WriteInPlace<true>(task, next);
    } else {
      if (works) WriteInPlace<false>(task, next);
      __syncthreads();
    }
  }

  if constexpr (kLogged) {
    __syncthreads();
    if (is_scout) MoveCursor(log.writers[blockIdx.x], 0);
    UnpinLog(log.writers[blockIdx.x]);
  }
}

// One block per log writer.
static __global__ void __launch_bounds__(kTileThreads)
    ReplayKernel(Step step, RedoLog log) {
  LogWriter& writer = log.writers[blockIdx.x];
  const uint64_t cursor = writer.cursor;
  const uint32_t index = CursorTile(cursor);
  if (!CursorIsOf(cursor, log.owner) || index >= step.tile_count) return;
  const LogSlot& slot = writer.slots[CursorSlot(cursor)];
  const NewValues logged = {LoadQuad<false>(slot.weight + QuadStart()),
                            LoadQuad<false>(slot.first_moment + QuadStart()),
                            LoadQuad<false>(slot.second_moment + QuadStart())};
  WriteInPlace<false>(MakeTask(step, index, step.tile_owners[index]), logged);
  __syncthreads();
  if (threadIdx.x == 0) {
    log.done[index] = 1;
    MoveCursor(writer, 0);
  }
}

}  // namespace gpumemd::kernels::cuda

#endif  // GPUMEMD_KERNELS_CUDA_UPDATE_CUH_
