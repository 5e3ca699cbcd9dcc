// Which weights each 2:4 pattern keeps, for CPU and GPU. Bit i of a result
// stands for element i. Ties go to the lower index.

#ifndef GPUMEMD_KERNELS_SPARSITY_PATTERNS_H_
#define GPUMEMD_KERNELS_SPARSITY_PATTERNS_H_

#include <cstdint>

#include "kernels/float_type.h"

namespace gpumemd::kernels::sparsity {

enum class Pattern : uint8_t { k1d, k2dBest, k2dGreedy };

// Magnitudes are the bits of fp32 absolute values, which order as integers do.
inline constexpr uint32_t kInfinity = 0x7f800000U;

template <typename T>
GPUMEMD_PORTABLE T Larger(T a, T b) {
  return a > b ? a : b;
}
template <typename T>
GPUMEMD_PORTABLE T Smaller(T a, T b) {
  return a < b ? a : b;
}

// The two largest of four keys, each of which has its low 8 bits clear. Those
// bits take the tie-break and the element's own bit of the result.
template <typename Key>
GPUMEMD_PORTABLE uint32_t KeepTwo(Key a, Key b, Key c, Key d) {
  a |= 0x31;
  b |= 0x22;
  c |= 0x14;
  d |= 0x08;
  const Key one = Larger(Larger(a, b), Smaller(c, d));
  const Key other = Larger(Larger(c, d), Smaller(a, b));
  return static_cast<uint32_t>(one | other) & 15U;
}

GPUMEMD_PORTABLE uint32_t Keep1d(const uint32_t* magnitudes) {
  return KeepTwo(uint64_t{magnitudes[0]} << 8, uint64_t{magnitudes[1]} << 8,
                 uint64_t{magnitudes[2]} << 8, uint64_t{magnitudes[3]} << 8);
}

// The best of the 90 ways to keep two in each row and column of a 4x4 block.
// Only additions in a fixed order, so every back end rounds alike.
GPUMEMD_PORTABLE uint32_t Keep2dBest(const uint32_t* magnitudes) {
  const auto pair = [](int index) { return (0xca6953U >> (4 * index)) & 15U; };
  double sums[4][13];  // By row, and by the pair's bits.
  for (int row = 0; row < 4; ++row) {
    for (int i = 0; i < 3; ++i) {
      for (int j = i + 1; j < 4; ++j) {
        sums[row][(1 << i) | (1 << j)] =
            double{BitCast<float>(magnitudes[4 * row + i])} +
            double{BitCast<float>(magnitudes[4 * row + j])};
      }
    }
  }
  uint32_t kept = 0xcc33;
  double best = -1;
  for (int i = 0; i < 6; ++i) {
    for (int j = 0; j < 6; ++j) {
      for (int k = 0; k < 6; ++k) {
        const uint32_t a = pair(i), b = pair(j), c = pair(k);
        if ((a & b & c) != 0 || (a | b | c) != 15) continue;
        const uint32_t d = a ^ b ^ c;  // The columns that have only one so far.
        const double sum = sums[0][a] + sums[1][b] + sums[2][c] + sums[3][d];
        if (sum > best) {
          best = sum;
          kept = a | b << 4 | c << 8 | d << 12;
        }
      }
    }
  }
  return kept;
}

// Takes the largest whose row and column have room, until none is left. That
// can end with seven.
GPUMEMD_PORTABLE uint32_t Keep2dGreedy(const uint32_t* magnitudes) {
  uint32_t kept = 0;
  for (uint32_t open = 0xffff; open != 0;) {
    int best = -1;
    for (int i = 0; i < 16; ++i) {
      if ((open >> i & 1U) == 0) continue;
      if (best < 0 || magnitudes[i] > magnitudes[best]) best = i;
    }
    const uint32_t row = 15U << (best & 12), column = 0x1111U << (best & 3);
    if ((kept & row) != 0) open &= ~row;
    if ((kept & column) != 0) open &= ~column;
    kept |= 1U << best;
    open &= ~kept;
  }
  return kept;
}

}  // namespace gpumemd::kernels::sparsity

#endif  // GPUMEMD_KERNELS_SPARSITY_PATTERNS_H_
