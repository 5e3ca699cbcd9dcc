// The tile loop and its replay. docs/resume.md argues why the log is right.

#ifndef GPUMEMD_KERNELS_CUDA_UPDATE_CUH_
#define GPUMEMD_KERNELS_CUDA_UPDATE_CUH_

#include <cstdint>

#include "kernels/cuda/quad.cuh"
#include "kernels/decide.h"
#include "kernels/tile.h"

namespace gpumemd::kernels::cuda {

// A block does one tile at a time, and a thread one quad of it.
inline constexpr uint32_t kUpdateThreads = kTileElements / 4;
// Measured on an H100 with the log on, as a share of copy bandwidth: 1 block
// 77%, 2 blocks 92%, 3 blocks 79%, at which the log no longer stays in L2.
inline constexpr uint32_t kUpdateBlocksPerSm = 2;

struct NewValues {
  Quad<float> weight;
  Quad<float> first_moment;
  Quad<float> second_moment;
};

// Where this thread's quad of a tile lies.
template <typename Format>
struct QuadPlace {
  using Storage = typename Format::Storage;

  __device__ explicit QuadPlace(const Tile& tile)
      : start(threadIdx.x * 4),
        count(static_cast<int>(tile.size) - static_cast<int>(start)),
        weight(static_cast<Storage*>(tile.weight) + start),
        gradient(static_cast<const Storage*>(tile.gradient) + start),
        first(tile.first_moment + start),
        second(tile.second_moment + start),
        whole(count >= 4 && QuadAligned(weight) && QuadAligned(gradient) &&
              QuadAligned(first) && QuadAligned(second)) {}

  uint32_t start;
  int count;
  Storage* weight;
  const Storage* gradient;
  float* first;
  float* second;
  bool whole;
};

template <bool kEvictFirst, typename Format>
__device__ __forceinline__ NewValues ComputeQuad(const Tile& tile) {
  const QuadPlace<Format> at(tile);
  const uint32_t kept = at.count > 0 ? QuadMask(tile.mask, at.start) : 0;
  Quad<typename Format::Storage> weight;
  Quad<typename Format::Storage> gradient;
  Quad<float> first;
  Quad<float> second;
  if (at.whole) {
    weight = LoadQuad<kEvictFirst>(at.weight);
    gradient = LoadQuad<kEvictFirst>(at.gradient);
    first = LoadQuad<kEvictFirst>(at.first);
    second = LoadQuad<kEvictFirst>(at.second);
  } else {
    weight = LoadEach(at.weight, at.count);
    gradient = LoadEach(at.gradient, at.count);
    first = LoadEach(at.first, at.count);
    second = LoadEach(at.second, at.count);
  }
  NewValues next;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const bool keep = (kept >> i & 1) != 0;
    // A dropped element's zeros would send the square root and the division
    // down their slow paths, so it computes on ones.
    const Element element =
        Adam::Apply(tile.coefficients,
                    {Format::Widen(weight.values[i]),
                     keep ? first.values[i] : 1, keep ? second.values[i] : 1},
                    Format::Widen(gradient.values[i]));
    next.weight.values[i] = keep ? element.weight : 0;
    next.first_moment.values[i] = keep ? element.first_moment : 0;
    next.second_moment.values[i] = keep ? element.second_moment : 0;
  }
  return next;
}

template <bool kEvictFirst>
__device__ __forceinline__ void WriteInPlace(const Tile& tile,
                                             const NewValues& next) {
  WithFormat(tile.type, [&](auto format) {
    using Format = decltype(format);
    const QuadPlace<Format> at(tile);
    Quad<typename Format::Storage> weight;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      weight.values[i] = Format::Narrow(next.weight.values[i]);
    }
    if (at.whole) {
      StoreQuad<kEvictFirst>(at.weight, weight);
      StoreQuad<kEvictFirst>(at.first, next.first_moment);
      StoreQuad<kEvictFirst>(at.second, next.second_moment);
    } else {
      StoreEach(at.weight, weight, at.count);
      StoreEach(at.first, next.first_moment, at.count);
      StoreEach(at.second, next.second_moment, at.count);
    }
  });
}

// Asks L2 to keep the line, so that the log costs no device-memory traffic.
__device__ __forceinline__ void StoreInLog(float* column, Quad<float> quad) {
  float* address = column + size_t{threadIdx.x} * 4;
#if __CUDA_ARCH__ >= 800
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_last.b64 %0, 1.0;" : "=l"(policy));
  asm volatile("st.global.L2::cache_hint.v4.f32 [%0], {%1, %2, %3, %4}, %5;"
               :
               : "l"(address), "f"(quad.values[0]), "f"(quad.values[1]),
                 "f"(quad.values[2]), "f"(quad.values[3]), "l"(policy)
               : "memory");
#else
  StoreQuad<false>(address, quad);
#endif
}

// Gives the log's share of L2 back to the kernels that follow.
__device__ __forceinline__ void UnpinLog([[maybe_unused]] LogWriter& writer) {
#if __CUDA_ARCH__ >= 800
  constexpr uint32_t kLine = 128;
  for (uint32_t at = threadIdx.x * kLine; at < sizeof(writer.slots);
       at += kUpdateThreads * kLine) {
    asm volatile("applypriority.global.L2::evict_normal [%0], 128;"
                 :
                 : "l"(reinterpret_cast<char*>(writer.slots) + at));
  }
#endif
}

// Called by one thread between two barriers: the release orders the block's
// earlier stores before the cursor, and the acquire its later ones after it.
// It costs one fence, where a store between two __threadfence() costs two.
__device__ __forceinline__ void MoveCursor(LogWriter& writer, uint64_t cursor) {
  [[maybe_unused]] uint64_t previous;
  asm volatile("atom.acq_rel.gpu.global.exch.b64 %0, [%1], %2;"
               : "=l"(previous)
               : "l"(&writer.cursor), "l"(cursor)
               : "memory");
}

// A persistent grid. Blocks draw tiles by ticket, since SMs differ in speed.
template <bool kLogged>
__global__ void __launch_bounds__(kUpdateThreads, kUpdateBlocksPerSm)
    UpdateKernel(Step step, RedoLog log) {
  __shared__ Tile tiles[2];
  __shared__ uint32_t indices[2];

  for (uint32_t i = blockIdx.x * kUpdateThreads + threadIdx.x;
       i < step.tensor_count; i += gridDim.x * kUpdateThreads) {
    CountStep(step, i);
  }

  // The scout looks up the next tile while the others work on this one. It is
  // not in the warp that moves the cursor, so the two waits overlap.
  const bool is_scout = threadIdx.x == 32;
  uint32_t ahead = blockIdx.x;
  uint32_t owner = 0;
  bool done = false;
  const auto peek = [&] {
    if (ahead >= step.tile_count) return;
    owner = __ldg(step.tile_owners + ahead);
    if constexpr (kLogged) done = log.done[ahead] != 0;
  };
  const auto announce = [&](uint32_t turn) {
    indices[turn] = ahead;
    if (ahead >= step.tile_count) return;
    tiles[turn] = LocateTile(step, ahead, owner);
    if (done) tiles[turn].size = 0;
  };
  if (is_scout) {
    peek();
    announce(0);
    ahead += gridDim.x;
  }
  __syncthreads();

  uint32_t slot = 0;
  for (uint32_t turn = 0; indices[turn] < step.tile_count; turn ^= 1) {
    const Tile& tile = tiles[turn];
    const bool busy = tile.size != 0;
    uint32_t ticket = 0;
    if (is_scout) {
      // One ticket is drawn per tile, so the counter wraps back to 0.
      ticket = atomicInc(step.ticket, step.tile_count - 1);
      peek();
    }
    NewValues next;
    if (busy) {
      WithFormat(tile.type, [&](auto format) {
        next = ComputeQuad<kLogged, decltype(format)>(tile);
      });
    }
    if constexpr (kLogged) {
      LogWriter& writer = log.writers[blockIdx.x];
      if (busy) {
        StoreInLog(writer.slots[slot].weight, next.weight);
        StoreInLog(writer.slots[slot].first_moment, next.first_moment);
        StoreInLog(writer.slots[slot].second_moment, next.second_moment);
      }
      __syncthreads();
      if (busy && threadIdx.x == 0) {
        MoveCursor(writer, LogCursor(log.owner, indices[turn], slot));
        log.done[indices[turn]] = 1;
      }
      slot ^= busy ? 1 : 0;
    } else if (busy) {
      WriteInPlace<false>(tile, next);
    }
    if (is_scout) {
      announce(turn ^ 1);
      ahead = ticket + 2 * gridDim.x;
    }
    __syncthreads();
    if (kLogged && busy) WriteInPlace<true>(tile, next);
  }

  if constexpr (kLogged) {
    __syncthreads();
    if (threadIdx.x == 0) MoveCursor(log.writers[blockIdx.x], 0);
    UnpinLog(log.writers[blockIdx.x]);
  }
}

// One block per log writer.
static __global__ void __launch_bounds__(kUpdateThreads)
    ReplayKernel(Step step, RedoLog log) {
  LogWriter& writer = log.writers[blockIdx.x];
  const uint64_t cursor = writer.cursor;
  const uint32_t index = CursorTile(cursor);
  if (!CursorIsOf(cursor, log.owner) || index >= step.tile_count) return;
  const LogSlot& slot = writer.slots[CursorSlot(cursor)];
  const uint32_t start = threadIdx.x * 4;
  WriteInPlace<false>(LocateTile(step, index, step.tile_owners[index]),
                      {LoadQuad<false>(slot.weight + start),
                       LoadQuad<false>(slot.first_moment + start),
                       LoadQuad<false>(slot.second_moment + start)});
  __syncthreads();
  if (threadIdx.x == 0) {
    log.done[index] = 1;
    MoveCursor(writer, 0);
  }
}

}  // namespace gpumemd::kernels::cuda

#endif  // GPUMEMD_KERNELS_CUDA_UPDATE_CUH_
