// 2:4 pruning by magnitude, for CPU and GPU.

#ifndef GPUMEMD_KERNELS_PRUNE_H_
#define GPUMEMD_KERNELS_PRUNE_H_

#include <cstdint>

#include "kernels/step.h"

namespace gpumemd::kernels {

// Writes mask byte `byte`, and zeroes the weights and moments that it drops.
// A group is four elements `stride` apart; its two largest stay, and ties go
// to the lower index.
//
// Zeroing a group's losers changes no element's verdict. So bytes may be done
// in any order or at once, and a pass that was cut short may be repeated.
template <typename Format>
GPUMEMD_PORTABLE void PruneByte(const TensorEntry& tensor, uint64_t stride,
                                uint64_t byte) {
  auto* weight = static_cast<typename Format::Storage*>(tensor.weight);
  // As integers, magnitudes have a total order, with NaN on top.
  const auto magnitude = [weight](uint64_t i) {
    return BitCast<uint32_t>(Format::Widen(weight[i])) & 0x7fffffffU;
  };
  uint32_t bits = 0;
  for (uint32_t bit = 0; bit < 8 && byte * 8 + bit < tensor.size; ++bit) {
    const uint64_t self = byte * 8 + bit;
    const uint64_t first = self - self / stride % 4 * stride;
    const uint32_t own = magnitude(self);
    int ahead = 0;
    for (uint64_t place = 0; place < 4; ++place) {
      const uint64_t other = first + place * stride;
      const uint32_t theirs = magnitude(other);
      ahead += theirs > own || (theirs == own && other < self) ? 1 : 0;
    }
    if (ahead < 2) {
      bits |= 1U << bit;
    } else {
      weight[self] = 0;
      tensor.first_moment[self] = 0;
      tensor.second_moment[self] = 0;
    }
  }
  tensor.mask[byte] = static_cast<uint8_t>(bits);
}

}  // namespace gpumemd::kernels

#endif  // GPUMEMD_KERNELS_PRUNE_H_
