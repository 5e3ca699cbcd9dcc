// Putting a mask in force, for CPU and GPU.

#ifndef GPUMEMD_KERNELS_MASK_H_
#define GPUMEMD_KERNELS_MASK_H_

#include <cstdint>

#include "kernels/step.h"

namespace gpumemd::kernels {

GPUMEMD_PORTABLE void ZeroElement(const Column& column, uint64_t index) {
  if (column.data == nullptr) return;
  if (column.compact) {
    static_cast<uint8_t*>(column.data)[index] = 0;
  } else if (column.type == FloatType::kFloat32) {
    static_cast<float*>(column.data)[index] = 0;
  } else {
    static_cast<uint16_t*>(column.data)[index] = 0;
  }
}

// Copies one byte of `mask` to the tensor's own, and zeroes what it drops.
// Bytes may be done in any order or at once.
GPUMEMD_PORTABLE void SetMaskByte(const TensorEntry& tensor,
                                  const uint8_t* mask, uint64_t byte) {
  const uint8_t bits = mask[byte];
  tensor.mask[byte] = bits;
  for (uint32_t bit = 0; bit < 8 && byte * 8 + bit < tensor.size; ++bit) {
    if ((bits >> bit & 1) != 0) continue;
    ZeroElement(tensor.weight, byte * 8 + bit);
    ZeroElement(tensor.master, byte * 8 + bit);
    ZeroElement(tensor.first_moment, byte * 8 + bit);
    ZeroElement(tensor.second_moment, byte * 8 + bit);
    ZeroElement(tensor.largest_moment, byte * 8 + bit);
  }
}

}  // namespace gpumemd::kernels

#endif  // GPUMEMD_KERNELS_MASK_H_
