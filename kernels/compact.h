// Compact state, for CPU and GPU: moments of 8 bits, and their random rounding.
//
// The moments of kCompactGroup neighbours share a grid, which is a range of
// float32 numbers whose low bits are zero. It is the finest such range that
// holds them all, so a small value is as precise as a large one, whatever their
// size. Code 0 is zero, and code 1 is the grid's lowest number.
//
// A value is rounded up or down at random, with the odds that keep its mean.
// A change far below one step of the grid therefore still counts.

#ifndef GPUMEMD_KERNELS_COMPACT_H_
#define GPUMEMD_KERNELS_COMPACT_H_

#include <cmath>
#include <cstdint>

#include "kernels/column.h"

namespace gpumemd::kernels {

inline constexpr uint32_t kCompactGroup = 64;

// A draw is a fraction of 2^32. This one rounds to the nearest number.
inline constexpr uint32_t kNearest = 0x80000000U;

// The draws of one tensor in one step.
struct Dice {
  uint32_t key;  // The tensor's.
  uint32_t step;

  // From step to step an element's draw advances by the golden ratio. Its
  // errors then cancel sooner than those of independent draws.
  GPUMEMD_PORTABLE uint32_t ForGroup(uint64_t group) const {
    uint32_t bits = (static_cast<uint32_t>(group) + key) * 0x85ebca6bU;
    bits = (bits ^ (bits >> 15) ^ key) * 0xc2b2ae35U;
    return (bits ^ (bits >> 16)) + step * 0x9e3779b9U;
  }

  // The draw of the element that lies `places` further on in the same group.
  static GPUMEMD_PORTABLE uint32_t Further(uint32_t draw, uint32_t places) {
    return draw + places * 0x6a09e667U;
  }
};

// The magnitudes in a group, as integers.
struct Spread {
  uint32_t largest = 0;
  // One less than the smallest but zero, which wraps around and is left out.
  uint32_t below_smallest = 0xffffffffU;

  GPUMEMD_PORTABLE void Add(Spread other) {
    largest = other.largest > largest ? other.largest : largest;
    below_smallest = other.below_smallest < below_smallest
                         ? other.below_smallest
                         : below_smallest;
  }
};

// A first moment is signed, and has 127 magnitudes. A second moment has 255.
template <bool kSigned>
class Grid {
 public:
  // A scale is the grid's lowest number, with its spacing in the low 4 bits.
  static GPUMEMD_PORTABLE Grid FromScale(float scale) {
    const auto bits = BitCast<uint32_t>(scale);
    return Grid(bits & ~15U, (bits & 15U) << kFinestShift, 0);
  }
  GPUMEMD_PORTABLE float scale() const {
    return BitCast<float>(lowest_ | spacing_ >> kFinestShift);
  }

  static GPUMEMD_PORTABLE uint32_t Magnitude(float value) {
    return kSigned ? MagnitudeBits(value) : BitCast<uint32_t>(value);
  }
  static GPUMEMD_PORTABLE Spread SpreadOf(float value) {
    return {Magnitude(value), Magnitude(value) - 1};
  }

  // The numbers of a grid always get one that holds them exactly, so storing
  // what was loaded changes no value.
  static GPUMEMD_PORTABLE Grid For(Spread spread) {
    const uint32_t largest =
        spread.largest < kInfinity ? spread.largest : kInfinity;
    const uint32_t smallest = spread.below_smallest + 1;
    const auto top = [&](uint32_t shift) {
      return (static_cast<int32_t>(largest - 1) >> shift) + 1;
    };
    const auto bottom = [&](uint32_t shift) {
      return static_cast<int32_t>((smallest < largest ? smallest : largest) >>
                                  shift);
    };
    uint32_t shift = kFinestShift;
    for (uint32_t finer = kFinestShift; finer < kCoarsestShift; ++finer) {
      shift += top(finer) - bottom(finer) >= kMagnitudes ? 1 : 0;
    }
    const int32_t reach = top(shift) - (kMagnitudes - 1);
    const int32_t lowest = bottom(shift) > reach ? bottom(shift) : reach;
    return Grid(static_cast<uint32_t>(lowest > 1 ? lowest : 1) << shift,
                1U << shift, (1U << 24) >> shift);
  }

  // If not, which is rare, each value must pass through Confine.
  GPUMEMD_PORTABLE bool Holds(Spread spread) const {
    return spread.below_smallest >= lowest_ - 1 && spread.largest < kInfinity;
  }

  // NaN becomes infinity. Below the grid, a first moment keeps its mean. A
  // second moment is rounded up, since the update divides by its root.
  GPUMEMD_PORTABLE float Confine(float value, uint32_t draw) const {
    uint32_t bits = Magnitude(value) < kInfinity ? Magnitude(value) : kInfinity;
    const float odds = static_cast<float>(draw >> 8) * 0x1p-24F;
    const bool vanishes =
        kSigned && BitCast<float>(bits) <= odds * BitCast<float>(lowest_);
    if (bits != 0 && bits < lowest_) bits = vanishes ? 0 : lowest_;
    return BitCast<float>(bits | SignOf(value));
  }

  // The code is the result's top byte. These two multiply where they could
  // shift or select, since a GPU has units to spare for that.
  GPUMEMD_PORTABLE uint32_t Encode(float value, uint32_t draw) const {
    const uint32_t zero = lowest_ - spacing_;
    const uint32_t bits = Magnitude(value) > zero ? Magnitude(value) : zero;
    return (bits * stretch_ + ((draw >> 8) - zero * stretch_)) | SignOf(value);
  }

  GPUMEMD_PORTABLE float Decode(uint32_t code) const {
    const uint32_t steps = kSigned ? code & kMagnitudes : code;
    const uint32_t bits = steps * spacing_ + (lowest_ - spacing_);
    const uint32_t limit = steps * 0x7fffffffU;  // Above all floats, or 0.
    return BitCast<float>((bits < limit ? bits : limit) |
                          (kSigned ? (code << 24) & kSignBit : 0));
  }

 private:
  static constexpr int32_t kMagnitudes = kSigned ? 127 : 255;
  // A grid keeps 6 bits of the mantissa at most, and 3 at least.
  static constexpr uint32_t kFinestShift = 17;
  static constexpr uint32_t kCoarsestShift = 20;
  static constexpr uint32_t kInfinity = 0x7f800000U;
  static constexpr uint32_t kSignBit = 0x80000000U;

  GPUMEMD_PORTABLE Grid(uint32_t lowest, uint32_t spacing, uint32_t stretch)
      : lowest_(lowest), spacing_(spacing), stretch_(stretch) {}

  static GPUMEMD_PORTABLE uint32_t SignOf(float value) {
    return kSigned ? BitCast<uint32_t>(value) & kSignBit : 0;
  }

  uint32_t lowest_;
  uint32_t spacing_;
  uint32_t stretch_;  // 2^24 / spacing_. Only Encode needs it.
};

// As Split and Join, with the upper 8 bits of the remainder.
struct ShortHalves {
  uint32_t weight;     // In its upper half.
  uint32_t remainder;  // In its second byte.
};

GPUMEMD_PORTABLE ShortHalves SplitShort(float value, uint32_t draw) {
#ifdef __CUDA_ARCH__
  // A GPU's arithmetic gives positive NaNs only.
  const auto canonical =
      static_cast<uint32_t>(min(BitCast<int32_t>(value), 0x7fc00000));
#else
  const uint32_t canonical = CanonicalBits(value);
#endif
  const uint32_t bits = canonical + (draw >> 24);
  return {bits + 0x8000U, bits};
}

GPUMEMD_PORTABLE float JoinShort(float weight, int32_t remainder) {
  const auto joined = BitCast<float>(BitCast<uint32_t>(weight) +
                                     static_cast<uint32_t>(remainder * 256));
  // A weight zeroed from outside has nothing to borrow from, and gives NaN.
#ifdef __CUDA_ARCH__
  return fmaxf(joined, weight - fabsf(weight));
#else
  return weight == 0 ? weight : joined;
#endif
}

}  // namespace gpumemd::kernels

#endif  // GPUMEMD_KERNELS_COMPACT_H_
