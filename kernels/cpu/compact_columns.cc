#include "kernels/cpu/compact_columns.h"

#include <algorithm>
#include <cstdint>

namespace gpumemd::kernels::cpu {
namespace {

// A lambda gets its caller's vector width only if it is inlined.
#define GPUMEMD_INLINED __attribute__((always_inline))

// The draws of one group.
struct Draws {
  GPUMEMD_PORTABLE Draws(Rounding rounding, uint64_t start)
      : first(rounding ? rounding->ForGroup(start / kCompactGroup) : kNearest),
        stride(rounding ? Dice::Further(0, 1) : 0) {}

  GPUMEMD_PORTABLE uint32_t operator[](uint32_t i) const {
    return first + i * stride;
  }

  uint32_t first;
  uint32_t stride;
};

// Calls body(offset, size) for each group. The size is a constant for all but
// the last, so the compiler vectorises their loops whole.
template <typename Body>
GPUMEMD_PORTABLE void ForEachGroup(uint32_t size, Body body) {
  const uint32_t whole = size / kCompactGroup * kCompactGroup;
  for (size_t at = 0; at < whole; at += kCompactGroup) body(at, kCompactGroup);
  if (whole < size) body(whole, size - whole);
}

template <bool kSigned>
GPUMEMD_PORTABLE void Decode(const Column& column, Extent extent,
                             float* __restrict values) {
  const auto* codes = static_cast<const uint8_t*>(column.data) + extent.start;
  const float* scales = column.scales + extent.start / kCompactGroup;
  ForEachGroup(extent.size, [&](size_t at, uint32_t size) GPUMEMD_INLINED {
    const auto grid = Grid<kSigned>::FromScale(scales[at / kCompactGroup]);
#pragma omp simd
    for (uint32_t i = 0; i < size; ++i) {
      values[at + i] = grid.Decode(codes[at + i]);
    }
  });
}

template <bool kSigned>
GPUMEMD_PORTABLE void Encode(const Column& column, Extent extent,
                             const float* values, Rounding rounding) {
  auto* codes = static_cast<uint8_t*>(column.data) + extent.start;
  float* scales = column.scales + extent.start / kCompactGroup;
  ForEachGroup(extent.size, [&](size_t at, uint32_t size) GPUMEMD_INLINED {
    const float* group = values + at;
    Spread spread;
#pragma GCC unroll 1
    for (uint32_t i = 0; i < size; ++i) {
      spread.Add(Grid<kSigned>::SpreadOf(group[i]));
    }
    const auto grid = Grid<kSigned>::For(spread);
    const Draws draws(rounding, extent.start + at);
    float confined[kCompactGroup];
    if (!grid.Holds(spread)) {
      for (uint32_t i = 0; i < size; ++i) {
        confined[i] = grid.Confine(group[i], draws[i]);
      }
      group = confined;
    }
    uint8_t* into = codes + at;
#pragma omp simd
    for (uint32_t i = 0; i < size; ++i) {
      into[i] = static_cast<uint8_t>(grid.Encode(group[i], draws[i]) >> 24);
    }
    scales[at / kCompactGroup] = grid.scale();
  });
}

// Clang cannot clone a function that a header has declared, so these four are
// the file's own.
GPUMEMD_WIDEST_VECTORS void DecodeEither(const Column& column, Extent extent,
                                         Sign sign, float* values) {
  if (sign == Sign::kAny) return Decode<true>(column, extent, values);
  Decode<false>(column, extent, values);
}

GPUMEMD_WIDEST_VECTORS void EncodeEither(const Column& column, Extent extent,
                                         Sign sign, const float* values,
                                         Rounding rounding) {
  if (sign == Sign::kAny) return Encode<true>(column, extent, values, rounding);
  Encode<false>(column, extent, values, rounding);
}

GPUMEMD_WIDEST_VECTORS void JoinEach(const TensorEntry& tensor, Extent extent,
                                     float* values) {
  const auto* weights =
      static_cast<const uint16_t*>(tensor.weight.data) + extent.start;
  const auto* remainders =
      static_cast<const int8_t*>(tensor.master.data) + extent.start;
#pragma omp simd
  for (uint32_t i = 0; i < extent.size; ++i) {
    values[i] = JoinShort(BFloat16::Widen(weights[i]), remainders[i]);
  }
}

GPUMEMD_WIDEST_VECTORS void SplitEach(const TensorEntry& tensor, Extent extent,
                                      const float* values, Rounding rounding) {
  auto* weights = static_cast<uint16_t*>(tensor.weight.data) + extent.start;
  auto* remainders = static_cast<uint8_t*>(tensor.master.data) + extent.start;
  ForEachGroup(extent.size, [&](size_t at, uint32_t size) GPUMEMD_INLINED {
    const Draws draws(rounding, extent.start + at);
#pragma GCC ivdep
    for (uint32_t i = 0; i < size; ++i) {
      const ShortHalves halves = SplitShort(values[at + i], draws[i]);
      weights[at + i] = static_cast<uint16_t>(halves.weight >> 16);
      remainders[at + i] = static_cast<uint8_t>(halves.remainder >> 8);
    }
  });
}

}  // namespace

void LoadCodes(const Column& column, Extent extent, Sign sign, float* values) {
  DecodeEither(column, extent, sign, values);
}

void StoreCodes(const Column& column, Extent extent, Sign sign,
                const float* values, Rounding rounding) {
  EncodeEither(column, extent, sign, values, rounding);
}

void LoadShortHalves(const TensorEntry& tensor, Extent extent, float* values) {
  JoinEach(tensor, extent, values);
}

void StoreShortHalves(const TensorEntry& tensor, Extent extent,
                      const float* values, Rounding rounding) {
  SplitEach(tensor, extent, values, rounding);
}

}  // namespace gpumemd::kernels::cpu
