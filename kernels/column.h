// The stored forms of weights, masters and moments, for CPU and GPU.

#ifndef GPUMEMD_KERNELS_COLUMN_H_
#define GPUMEMD_KERNELS_COLUMN_H_

#include <cmath>
#include <cstdint>

#include "kernels/float_type.h"

namespace gpumemd::kernels {

inline constexpr uint32_t kScaleBlock = 128;

// One value per element of a tensor.
struct Column {
  void* data;     // Null if the tensor has no such column, which reads as 0.
  float* scales;  // Optional: one per kScaleBlock elements.
  FloatType type;
  // It has one byte for each element, whatever `type` says. A moment then has
  // one scale per kCompactGroup elements. See compact.h.
  bool compact;
};

GPUMEMD_PORTABLE uint32_t ElementBytes(const Column& column) {
  return column.compact ? 1 : SizeOf(column.type);
}

// See MasterKind.
enum class Master : uint8_t { kFollowing, kLeading, kRemainder, kNone };

// As integers, magnitudes have a total order, with NaN on top.
GPUMEMD_PORTABLE uint32_t MagnitudeBits(float value) {
  return BitCast<uint32_t>(value) & 0x7fffffffU;
}

struct BlockScale {
  float scale;
  float inverse;
};

// The power of two that puts a block's largest magnitude in [2^14, 2^15), near
// the top of float16's range.
GPUMEMD_PORTABLE BlockScale ScaleFor(uint32_t largest_bits) {
  const uint32_t largest = largest_bits >> 23;
  const uint32_t exponent = largest > 14 ? largest - 14 : 1;
  return {BitCast<float>(exponent << 23),
          BitCast<float>((254 - exponent) << 23)};
}

// The master, unless the weight is no longer its rounding.
template <typename Format>
GPUMEMD_PORTABLE float FollowWeight(float master, float weight) {
  const float rounded = Format::Widen(Format::Narrow(master));
  return BitCast<uint32_t>(rounded) == BitCast<uint32_t>(weight) ? master
                                                                 : weight;
}

// A float32 as a bfloat16 and a signed remainder. Ties round away from zero,
// since rounding to even would need a seventeenth bit.
struct Halves {
  uint16_t weight;
  uint16_t remainder;
};

// With the one NaN that no rounding can carry into the sign.
GPUMEMD_PORTABLE uint32_t CanonicalBits(float value) {
  return std::isnan(value) ? 0x7fc00000U : BitCast<uint32_t>(value);
}

GPUMEMD_PORTABLE Halves Split(float value) {
  const uint32_t bits = CanonicalBits(value);
  return {static_cast<uint16_t>((bits + 0x8000U) >> 16),
          static_cast<uint16_t>(bits)};
}

GPUMEMD_PORTABLE float Join(Halves halves) {
  const uint32_t high = uint32_t{halves.weight} << 16;
  const auto low = static_cast<int16_t>(halves.remainder);
  // A weight zeroed from outside has nothing to borrow from.
  const bool stale = (high << 1) == 0 && low < 0;
  return BitCast<float>(stale ? high : high + static_cast<uint32_t>(low));
}

}  // namespace gpumemd::kernels

#endif  // GPUMEMD_KERNELS_COLUMN_H_
