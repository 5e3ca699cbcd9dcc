// What the CPU's and the GPU's loops share.

#ifndef GPUMEMD_KERNELS_PACK_ELEMENT_H_
#define GPUMEMD_KERNELS_PACK_ELEMENT_H_

#include <cstdint>

#include "kernels/float_type.h"
#include "kernels/pack/pack.h"

namespace gpumemd::kernels::pack {

struct Float64 {
  using Storage = double;
  static GPUMEMD_PORTABLE double Widen(double value) { return value; }
  static GPUMEMD_PORTABLE double Narrow(double value) { return value; }
};

GPUMEMD_PORTABLE uint32_t BytesOf(PackType type) {
  return type == PackType::kFloat64 ? 8 : SizeOf(static_cast<FloatType>(type));
}

GPUMEMD_PORTABLE bool NeedsFloat64(const PackRange& range) {
  return range.source_type == PackType::kFloat64 ||
         range.destination_type == PackType::kFloat64;
}

GPUMEMD_PORTABLE bool CopiesBits(const PackRange& range) {
  return range.source_type == range.destination_type && !range.add &&
         range.divisor == 1;
}

inline bool ChangesNothing(const PackRange& range) {
  return range.count == 0 || (range.source == nullptr && range.add) ||
         (range.source == range.destination && CopiesBits(range));
}

// Calls `body` with the format that `type` names, which fits in a Math.
#ifdef __NVCC__
#pragma nv_exec_check_disable
#endif
template <typename Math, typename Body>
GPUMEMD_PORTABLE void WithPackFormat(PackType type, Body&& body) {
  if constexpr (sizeof(Math) == sizeof(double)) {
    if (type == PackType::kFloat64) return body(Float64{});
  }
  WithFormat(static_cast<FloatType>(type), body);
}

template <typename Format, typename Math>
GPUMEMD_PORTABLE typename Format::Storage NarrowTo(Math value) {
  using Wide = decltype(Format::Widen({}));
  return Format::Narrow(static_cast<Wide>(value));
}

// Up to `length` of its elements, from `first` on.
GPUMEMD_PORTABLE PackRange Slice(PackRange range, uint64_t first,
                                 uint64_t length) {
  range.destination = static_cast<char*>(range.destination) +
                      first * BytesOf(range.destination_type);
  if (range.source != nullptr) {
    range.source = static_cast<const char*>(range.source) +
                   first * BytesOf(range.source_type);
  }
  range.count = range.count - first < length ? range.count - first : length;
  return range;
}

GPUMEMD_PORTABLE uint16_t MeanOfColumn(const uint16_t* top, int rows,
                                       uint64_t stride) {
  float sum = Float16::Widen(*top);
  for (int row = 1; row < rows; ++row) sum += Float16::Widen(top[row * stride]);
  return Float16::Narrow(sum / static_cast<float>(rows));
}

}  // namespace gpumemd::kernels::pack

#endif  // GPUMEMD_KERNELS_PACK_ELEMENT_H_
