// One thread's loads and stores of its elements of a tile.

#ifndef GPUMEMD_KERNELS_CUDA_ACCESS_CUH_
#define GPUMEMD_KERNELS_CUDA_ACCESS_CUH_

#include <cstdint>

#include "kernels/column.h"
#include "kernels/compact.h"
#include "kernels/cuda/quad.cuh"

namespace gpumemd::kernels::cuda {

inline constexpr uint32_t kWarpThreads = 32;
inline constexpr uint32_t kWholeWarp = 0xffffffffU;
static_assert(kScaleBlock == 4 * kWarpThreads, "a warp shares one scale");

// A thread has kRuns runs of kRun consecutive elements, and moves each run with
// one access. Neighbouring threads have neighbouring runs, and kLanes of them
// share a group of kCompactGroup elements. A ragged access goes element by
// element, and so takes any size and alignment.
template <uint32_t kRun, uint32_t kRuns, bool kRagged = false>
struct Access {
  static constexpr uint32_t kSize = kRun * kRuns;
  static constexpr uint32_t kLanes = kCompactGroup / kSize;
  static constexpr uint32_t kAll = (1U << kSize) - 1;
  static_assert(!kRagged || kSize == 4);

  using Floats = Pack<float, kSize>;
  using Words = Pack<uint32_t, kSize>;

  // The elements as they were loaded. Widening waits for the load, so all of a
  // thread's loads come first.
  struct Loaded {
    uint32_t words[kSize];  // Narrower elements fill the first ones.
    float scale;

    __device__ __forceinline__ uint16_t Half(uint32_t i) const {
      return static_cast<uint16_t>(words[i / 2] >> (i % 2 * 16));
    }
    __device__ __forceinline__ uint32_t Byte(uint32_t i) const {
      return __byte_perm(words[i / 4], 0, 0x4440 + i % 4);
    }
    __device__ __forceinline__ int32_t SignedByte(uint32_t i) const {
      return __dp4a(static_cast<int32_t>(words[i / 4]), 1 << (i % 4 * 8), 0);
    }
  };

  uint64_t start;  // The first element.
  int32_t count;   // How many elements the tile has from there on.

  // For thread `thread` of those that share a tile.
  static __device__ __forceinline__ Access Of(uint64_t tile_start,
                                              uint32_t tile_size,
                                              uint32_t thread) {
    const uint32_t offset =
        thread / kLanes * kCompactGroup + thread % kLanes * kRun;
    return {tile_start + offset,
            static_cast<int32_t>(kRagged ? tile_size - offset : kSize)};
  }

  // How far element `i` lies from the first.
  static __device__ __forceinline__ uint32_t Offset(uint32_t i) {
    return i / kRun * kRun * kLanes + i % kRun;
  }

  // Bit i is set if element i exists, and is kept by `mask`, which may be null.
  __device__ __forceinline__ uint32_t Kept(const uint8_t* mask) const {
    if (count <= 0) return 0;
    const uint32_t present = kRagged && count < 4 ? (1U << count) - 1 : kAll;
    if (mask == nullptr) return present;
    uint32_t bits = 0;
#pragma unroll
    for (uint32_t i = 0; i < kSize; i += kRun) {
      bits |= (QuadMask(mask, start + Offset(i)) & ((1U << kRun) - 1)) << i;
    }
    return bits & present;
  }

  // The draw of the first element.
  __device__ __forceinline__ uint32_t Draw(Dice dice) const {
    return Dice::Further(dice.ForGroup(start / kCompactGroup),
                         static_cast<uint32_t>(start % kCompactGroup));
  }

  __device__ __forceinline__ Loaded Load(const Column& column) const {
    Loaded loaded = {{}, 1};
    if (column.data == nullptr) return loaded;
    if (column.compact) {
      LoadAs<uint8_t>(column.data, loaded);
    } else if (column.type == FloatType::kFloat32) {
      LoadAs<float>(column.data, loaded);
      return loaded;
    } else {
      LoadAs<uint16_t>(column.data, loaded);
    }
    if ((column.compact || column.scales != nullptr) && count > 0) {
      loaded.scale =
          __ldcg(column.scales + (column.compact ? start / kCompactGroup
                                                 : start / kScaleBlock));
    }
    return loaded;
  }

  // kSigned matters to compact moments only.
  template <bool kSigned = true>
  __device__ __forceinline__ Floats Widen(const Column& column,
                                          const Loaded& loaded) const {
    Floats floats;
    if (column.compact) {
      const auto grid = Grid<kSigned>::FromScale(loaded.scale);
#pragma unroll
      for (uint32_t i = 0; i < kSize; ++i) {
        floats.values[i] = grid.Decode(loaded.Byte(i));
      }
    } else if (column.type == FloatType::kFloat32) {
#pragma unroll
      for (uint32_t i = 0; i < kSize; ++i) {
        floats.values[i] = BitCast<float>(loaded.words[i]);
      }
    } else {
      WithHalfFormat(column.type, [&](auto format) {
#pragma unroll
        for (uint32_t i = 0; i < kSize; ++i) {
          floats.values[i] = format.Widen(loaded.Half(i));
          if (column.scales != nullptr) floats.values[i] *= loaded.scale;
        }
      });
    }
    return floats;
  }

  // A whole warp calls it, with zeros for the elements past the end.
  template <bool kSigned = true>
  __device__ __forceinline__ void Store(const Column& column, Floats floats,
                                        uint32_t draw = kNearest) const {
    if (column.data == nullptr) return;
    if (column.compact) return StoreCodes<kSigned>(column, floats, draw);
    if (column.type == FloatType::kFloat32) return StoreAs(column.data, floats);
    if (kSize == 4 && column.scales != nullptr) Rescale(column.scales, floats);
    Pack<uint16_t, kSize> halves;
    WithHalfFormat(column.type, [&](auto format) {
#pragma unroll
      for (uint32_t i = 0; i < kSize; ++i) {
        halves.values[i] = format.Narrow(floats.values[i]);
      }
    });
    StoreAs(column.data, halves);
  }

  template <typename T>
  __device__ __forceinline__ void StoreAs(void* array,
                                          const Pack<T, kSize>& pack) const {
    uint32_t words[sizeof(pack) / 4];
    memcpy(words, &pack, sizeof(pack));
    StorePacked<T>(array, words);
  }

  // Stores byte kByte of each word.
  template <uint32_t kByte>
  __device__ __forceinline__ void StoreBytes(void* array,
                                             const Words& words) const {
    constexpr uint32_t kPair = 0x40 + 0x11 * kByte;
    uint32_t packed[kSize / 4];
#pragma unroll
    for (uint32_t i = 0; i < kSize; i += 4) {
      const uint32_t* four = words.values + i;
      packed[i / 4] = __byte_perm(__byte_perm(four[0], four[1], kPair),
                                  __byte_perm(four[2], four[3], kPair), 0x5410);
    }
    StorePacked<uint8_t>(array, packed);
  }

  __device__ __forceinline__ void StoreUpperHalves(void* array,
                                                   const Words& words) const {
    uint32_t packed[kSize / 2];
#pragma unroll
    for (uint32_t i = 0; i < kSize; i += 2) {
      packed[i / 2] = __byte_perm(words.values[i], words.values[i + 1], 0x7632);
    }
    StorePacked<uint16_t>(array, packed);
  }

 private:
  template <typename T>
  __device__ __forceinline__ void StorePacked(void* array,
                                              const uint32_t* words) const {
    T* address = static_cast<T*>(array) + start;
    if constexpr (kRagged) {
      Quad<T> quad;
      memcpy(&quad, words, sizeof(quad));
      StoreEach(address, quad, count);
    } else {
#pragma unroll
      for (uint32_t i = 0; i < kSize; i += kRun) {
        StoreRun<kRun>(address + Offset(i), words + i * sizeof(T) / 4);
      }
    }
  }

  template <typename T>
  __device__ __forceinline__ void LoadAs(const void* array,
                                         Loaded& loaded) const {
    const T* address = static_cast<const T*>(array) + start;
    if constexpr (kRagged) {
      const Quad<T> quad = LoadEach(address, count);
      memcpy(loaded.words, &quad, sizeof(quad));
    } else {
#pragma unroll
      for (uint32_t i = 0; i < kSize; i += kRun) {
        LoadRun<kRun>(address + Offset(i), loaded.words + i * sizeof(T) / 4);
      }
    }
  }

  template <bool kSigned>
  __device__ __forceinline__ void StoreCodes(const Column& column,
                                             Floats floats,
                                             uint32_t draw) const {
    Spread spread;
#pragma unroll
    for (const float value : floats.values) {
      spread.Add(Grid<kSigned>::SpreadOf(value));
    }
#pragma unroll
    for (int distance = 1; distance < static_cast<int>(kLanes); distance *= 2) {
      spread.Add(
          {__shfl_xor_sync(kWholeWarp, spread.largest, distance),
           __shfl_xor_sync(kWholeWarp, spread.below_smallest, distance)});
    }
    const auto grid = Grid<kSigned>::For(spread);
    if (!grid.Holds(spread)) {
#pragma unroll
      for (uint32_t i = 0; i < kSize; ++i) {
        floats.values[i] =
            grid.Confine(floats.values[i], Dice::Further(draw, Offset(i)));
      }
    }
    Words codes;
#pragma unroll
    for (uint32_t i = 0; i < kSize; ++i) {
      codes.values[i] =
          grid.Encode(floats.values[i], Dice::Further(draw, Offset(i)));
    }
    StoreBytes<3>(column.data, codes);
    if (start % kCompactGroup == 0 && count > 0) {
      __stcg(column.scales + start / kCompactGroup, grid.scale());
    }
  }

  __device__ __forceinline__ void Rescale(float* scales, Floats& floats) const {
    uint32_t largest = 0;
    for (const float value : floats.values) {
      largest = max(largest, MagnitudeBits(value));
    }
    for (uint32_t distance = 1; distance < kWarpThreads; distance *= 2) {
      largest = max(largest, __shfl_xor_sync(kWholeWarp, largest,
                                             static_cast<int>(distance)));
    }
    const BlockScale block = ScaleFor(largest);
    for (float& value : floats.values) value *= block.inverse;
    if (start % kScaleBlock == 0 && count > 0) {
      scales[start / kScaleBlock] = block.scale;
    }
  }
};

using WholeQuad = Access<4, 1>;
using RaggedQuad = Access<4, 1, true>;

__device__ __forceinline__ bool QuadAligned(const void* address,
                                            FloatType type) {
  return (reinterpret_cast<uintptr_t>(address) & (4 * SizeOf(type) - 1)) == 0;
}

}  // namespace gpumemd::kernels::cuda

#endif  // GPUMEMD_KERNELS_CUDA_ACCESS_CUH_
