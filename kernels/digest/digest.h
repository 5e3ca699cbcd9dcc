// A 64-bit digest of memory, which tells whether two copies of it are the same.
// It is never stored, and no defence against a forger.

#ifndef GPUMEMD_KERNELS_DIGEST_DIGEST_H_
#define GPUMEMD_KERNELS_DIGEST_DIGEST_H_

#include <cstdint>
#include <span>

#include "kernels/float_type.h"
#include "kernels/kernels.h"

namespace gpumemd::kernels {

struct Extent {
  const char* data = nullptr;
  uint64_t bytes = 0;
};

// SplitMix64's finaliser, of a word and its place.
GPUMEMD_PORTABLE uint64_t DigestTerm(uint64_t word, uint64_t index) {
  word += (index + 1) * 0x9e3779b97f4a7c15;
  word = (word ^ (word >> 30)) * 0xbf58476d1ce4e5b9;
  word = (word ^ (word >> 27)) * 0x94d049bb133111eb;
  return word ^ (word >> 31);
}

// The digest is the sum of the terms of all 8-byte words, the last padded with
// zeros. This adds up every `stride`-th from word `first` to byte `end`.
GPUMEMD_PORTABLE uint64_t DigestShare(const char* data, uint64_t first,
                                      uint64_t end, uint64_t stride) {
  uint64_t sum = 0;
  uint64_t i = first;
  if (reinterpret_cast<uintptr_t>(data) % 8 == 0) {
    const auto* words = reinterpret_cast<const uint64_t*>(data);
#ifdef __CUDA_ARCH__
#pragma unroll 8
#endif
    for (; i < end / 8; i += stride) sum += DigestTerm(words[i], i);
  }
  for (; 8 * i < end; i += stride) {
    uint64_t word = 0;
    for (uint64_t at = 8 * i; at < end && at < 8 * i + 8; ++at) {
      word |= uint64_t{static_cast<uint8_t>(data[at])} << (at % 8 * 8);
    }
    sum += DigestTerm(word, i);
  }
  return sum;
}

namespace cuda {

// Adds each extent's digest to its word of `sums`, all on the current GPU.
// Errors are left for cudaGetLastError.
void LaunchDigests(std::span<const Extent> extents, uint64_t* sums,
                   Stream stream);

}  // namespace cuda
}  // namespace gpumemd::kernels

#endif  // GPUMEMD_KERNELS_DIGEST_DIGEST_H_
