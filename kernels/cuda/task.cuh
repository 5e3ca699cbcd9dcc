// One thread's share of a tile: its loads, its arithmetic and its stores.

#ifndef GPUMEMD_KERNELS_CUDA_TASK_CUH_
#define GPUMEMD_KERNELS_CUDA_TASK_CUH_

#include <cstdint>
#include <type_traits>

#include "kernels/cuda/quad.cuh"
#include "kernels/tile.h"

namespace gpumemd::kernels::cuda {

// A block does one tile at a time, and a thread one quad of it. One more warp,
// the scout, finds the next tile.
inline constexpr uint32_t kTileThreads = kTileElements / 4;
inline constexpr uint32_t kUpdateThreads = kTileThreads + 32;
// On an H100 with the log on, 1 block reaches 77% of copy bandwidth, 2 blocks
// 91%, and 3 blocks 79%, since their log no longer stays in L2.
inline constexpr uint32_t kUpdateBlocksPerSm = 2;

// A tile, as the scout hands it to the block.
struct Task {
  Tile tile;
  uint32_t index;
  bool whole;  // Of full size, and aligned for quads.
};

__device__ __forceinline__ Task MakeTask(const Step& step, uint32_t index,
                                         uint32_t owner) {
  const Tile tile = LocateTile(step, index, owner);
  const auto bits = [](const void* p) {
    return reinterpret_cast<uintptr_t>(p);
  };
  const uintptr_t misaligned =
      ((bits(tile.weight) | bits(tile.gradient)) &
       (4 * SizeOf(tile.type) - 1)) |
      ((bits(tile.first_moment) | bits(tile.second_moment)) & 15);
  return {tile, index, tile.size == kTileElements && misaligned == 0};
}

struct NewValues {
  Quad<float> weight;
  Quad<float> first_moment;
  Quad<float> second_moment;
};

__device__ __forceinline__ uint32_t QuadStart() { return threadIdx.x * 4; }

// This thread's quad of one of a tile's arrays.
template <bool kEvictFirst, bool kWhole, typename T>
__device__ __forceinline__ Quad<T> Load(const void* array, uint32_t size) {
  const T* address = static_cast<const T*>(array) + QuadStart();
  return kWhole ? LoadQuad<kEvictFirst>(address)
                : LoadEach(address, int64_t{size} - QuadStart());
}

template <bool kEvictFirst, bool kWhole, typename T>
__device__ __forceinline__ void Store(void* array, uint32_t size,
                                      Quad<T> quad) {
  T* address = static_cast<T*>(array) + QuadStart();
  if constexpr (kWhole) {
    StoreQuad<kEvictFirst>(address, quad);
  } else {
    StoreEach(address, quad, int64_t{size} - QuadStart());
  }
}

// Calls body(format, whole), with both known at compile time.
template <typename Body>
__device__ __forceinline__ void Specialize(const Task& task, Body body) {
  WithFormat(task.tile.type, [&](auto format) {
    if (task.whole) {
      body(format, std::true_type{});
    } else {
      body(format, std::false_type{});
    }
  });
}

template <bool kEvictFirst>
__device__ __forceinline__ void Compute(const Task& task, NewValues& next) {
  Specialize(task, [&](auto format, auto whole) {
    using Format = decltype(format);
    using Storage = typename Format::Storage;
    constexpr bool kWhole = decltype(whole)::value;
    const Tile& tile = task.tile;
    const uint32_t size = tile.size;
    const auto weight = Load<kEvictFirst, kWhole, Storage>(tile.weight, size);
    const auto gradient =
        Load<kEvictFirst, kWhole, Storage>(tile.gradient, size);
    const auto first =
        Load<kEvictFirst, kWhole, float>(tile.first_moment, size);
    const auto second =
        Load<kEvictFirst, kWhole, float>(tile.second_moment, size);
    const uint32_t kept =
        kWhole || QuadStart() < size ? QuadMask(tile.mask, QuadStart()) : 0;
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
  });
}

template <bool kEvictFirst>
__device__ __forceinline__ void WriteInPlace(const Task& task,
                                             const NewValues& next) {
  Specialize(task, [&](auto format, auto whole) {
    using Format = decltype(format);
    using Storage = typename Format::Storage;
    constexpr bool kWhole = decltype(whole)::value;
    const Tile& tile = task.tile;
    Quad<Storage> weight;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      weight.values[i] = Format::Narrow(next.weight.values[i]);
    }
    Store<kEvictFirst, kWhole>(tile.weight, tile.size, weight);
    Store<kEvictFirst, kWhole>(tile.first_moment, tile.size, next.first_moment);
    Store<kEvictFirst, kWhole>(tile.second_moment, tile.size,
                               next.second_moment);
  });
}

}  // namespace gpumemd::kernels::cuda

#endif  // GPUMEMD_KERNELS_CUDA_TASK_CUH_
