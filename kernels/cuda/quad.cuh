// Consecutive elements that one thread moves with one access. A quad has four.

#ifndef GPUMEMD_KERNELS_CUDA_QUAD_CUH_
#define GPUMEMD_KERNELS_CUDA_QUAD_CUH_

#include <cstdint>
#include <type_traits>

#include "kernels/float_type.h"

namespace gpumemd::kernels::cuda {

template <typename T, uint32_t kSize>
struct alignas(4 * sizeof(T)) Pack {
  T values[kSize];
};

template <typename T>
using Quad = Pack<T, 4>;

// The widest type that moves kBytes in equal parts.
template <uint32_t kBytes>
using Chunk = std::conditional_t<kBytes == 4, uint32_t,
                                 std::conditional_t<kBytes == 8, uint2, uint4>>;

template <uint32_t kRun, typename T>
__device__ __forceinline__ void LoadRun(const T* address, uint32_t* words) {
  using Bits = Chunk<kRun * sizeof(T)>;
#pragma unroll
  for (uint32_t i = 0; i < kRun * sizeof(T) / sizeof(Bits); ++i) {
    const Bits bits = __ldcg(reinterpret_cast<const Bits*>(address) + i);
    memcpy(words + i * sizeof(Bits) / 4, &bits, sizeof(bits));
  }
}

template <uint32_t kRun, typename T>
__device__ __forceinline__ void StoreRun(T* address, const uint32_t* words) {
  using Bits = Chunk<kRun * sizeof(T)>;
#pragma unroll
  for (uint32_t i = 0; i < kRun * sizeof(T) / sizeof(Bits); ++i) {
    Bits bits;
    memcpy(&bits, words + i * sizeof(Bits) / 4, sizeof(bits));
    __stcg(reinterpret_cast<Bits*>(address) + i, bits);
  }
}

template <typename T>
using QuadBits = Chunk<4 * sizeof(T)>;

template <typename T>
__device__ __forceinline__ bool QuadAligned(const T* address) {
  return reinterpret_cast<uintptr_t>(address) % sizeof(Quad<T>) == 0;
}

template <typename T>
__device__ __forceinline__ Quad<T> LoadQuad(const T* address) {
  const auto* bits = reinterpret_cast<const QuadBits<T>*>(address);
  return BitCast<Quad<T>>(__ldcg(bits));
}

template <typename T>
__device__ __forceinline__ void StoreQuad(T* address, Quad<T> quad) {
  auto* bits = reinterpret_cast<QuadBits<T>*>(address);
  __stcg(bits, BitCast<QuadBits<T>>(quad));
}

// For tails and unaligned tensors. Elements from `count` on read as zero.
template <typename T>
__device__ __forceinline__ Quad<T> LoadEach(const T* address, int64_t count) {
  Quad<T> quad = {};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (i < count) quad.values[i] = address[i];
  }
  return quad;
}

template <typename T>
__device__ __forceinline__ void StoreEach(T* address, Quad<T> quad,
                                          int64_t count) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (i < count) address[i] = quad.values[i];
  }
}

// The mask bits of the quad at element `start`, in the low four.
__device__ __forceinline__ uint32_t QuadMask(const uint8_t* mask,
                                             uint64_t start) {
  return mask != nullptr ? __ldg(mask + start / 8) >> (start % 8) : 0xf;
}

}  // namespace gpumemd::kernels::cuda

#endif  // GPUMEMD_KERNELS_CUDA_QUAD_CUH_
