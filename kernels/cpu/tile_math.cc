#include "kernels/cpu/tile_math.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

// One build runs on any x86-64, with the widest vectors that it has.
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)
#define GPUMEMD_WIDEST_VECTORS \
  __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define GPUMEMD_WIDEST_VECTORS
#endif

namespace gpumemd::kernels::cpu {
namespace {

struct Columns {
  float* weight;
  float* first_moment;
  float* second_moment;
};

// `values` as floats: itself, or `buffer` filled from it.
GPUMEMD_PORTABLE const float* AsFloats(const void* values, FloatType type,
                                       uint32_t size, float* buffer) {
  if (type == FloatType::kFloat32) return static_cast<const float*>(values);
  const auto* bits = static_cast<const uint16_t*>(values);
  if (type == FloatType::kBFloat16) {
    for (uint32_t i = 0; i < size; ++i) buffer[i] = BFloat16::Widen(bits[i]);
  } else {
    for (uint32_t i = 0; i < size; ++i) buffer[i] = Float16::Widen(bits[i]);
  }
  return buffer;
}

GPUMEMD_PORTABLE void StoreWeights(const float* values, const Tile& tile) {
  WithFormat(tile.type, [&]<typename Format>(Format) {
    auto* weight = static_cast<typename Format::Storage*>(tile.weight);
    const uint32_t size = tile.size;
    for (uint32_t i = 0; i < size; ++i) weight[i] = Format::Narrow(values[i]);
  });
}

GPUMEMD_PORTABLE void ZeroDropped(const uint8_t* mask, uint32_t size,
                                  float* values) {
  for (uint32_t start = 0; start < size; start += 32) {
    const uint32_t count = std::min(32U, size - start);
    uint32_t bits = 0;
    for (uint32_t byte = 0; byte * 8 < count; ++byte) {
      bits |= uint32_t{mask[start / 8 + byte]} << (8 * byte);
    }
    float* word = values + start;
#pragma omp simd
    for (uint32_t i = 0; i < count; ++i) {
      const uint32_t keep = 0U - ((bits >> i) & 1U);
      word[i] = BitCast<float>(BitCast<uint32_t>(word[i]) & keep);
    }
  }
}

// `out` may be the tile's own memory.
GPUMEMD_WIDEST_VECTORS void Compute(const Tile& tile, Columns out) {
  float widened[2][kTileElements];
  const uint32_t size = tile.size;
  const float* weight = AsFloats(tile.weight, tile.type, size, widened[0]);
  const float* gradient = AsFloats(tile.gradient, tile.type, size, widened[1]);
  const float* first = tile.first_moment;
  const float* second = tile.second_moment;
  const Adam::Coefficients coefficients = tile.coefficients;
#pragma GCC ivdep
  for (uint32_t i = 0; i < size; ++i) {
    const Element next = Adam::Apply(
        coefficients, {weight[i], first[i], second[i]}, gradient[i]);
    out.weight[i] = next.weight;
    out.first_moment[i] = next.first_moment;
    out.second_moment[i] = next.second_moment;
  }
  if (tile.mask == nullptr) return;
  for (float* column : {out.weight, out.first_moment, out.second_moment}) {
    ZeroDropped(tile.mask, size, column);
  }
}

GPUMEMD_WIDEST_VECTORS double SumOfSquares(const void* source, FloatType type,
                                           const uint8_t* mask, uint32_t size,
                                           float factor) {
  float buffer[kTileElements];
  const float* values = AsFloats(source, type, size, buffer);
  if (mask != nullptr) {
    if (values != buffer) std::copy_n(values, size, buffer);
    ZeroDropped(mask, size, buffer);
    values = buffer;
  }
  // A fixed number of lanes gives the same sum at every vector width.
  constexpr uint32_t kLanes = 32;
  float lanes[kLanes] = {};
  const uint32_t whole = size / kLanes * kLanes;
  for (const float* row = values; row != values + whole; row += kLanes) {
    for (uint32_t i = 0; i < kLanes; ++i) {
      lanes[i] += (row[i] * factor) * (row[i] * factor);
    }
  }
  for (uint32_t i = whole; i < size; ++i) {
    lanes[i - whole] += (values[i] * factor) * (values[i] * factor);
  }
  double sum = 0;
  for (const float lane : lanes) sum += lane;
  return sum;
}

}  // namespace

double SquaredNorm(const GradientSpan& span, float factor) {
  double sum = 0;
  for (uint64_t start = 0; start < span.size; start += kTileElements) {
    sum += SumOfSquares(
        static_cast<const char*>(span.source) + start * SizeOf(span.type),
        span.type, span.mask != nullptr ? span.mask + start / 8 : nullptr,
        std::min<uint64_t>(kTileElements, span.size - start), factor);
  }
  return sum;
}

void UpdateInPlace(const Tile& tile) {
  if (tile.type == FloatType::kFloat32) {
    Compute(tile, {static_cast<float*>(tile.weight), tile.first_moment,
                   tile.second_moment});
    return;
  }
  float weight[kTileElements];
  Compute(tile, {weight, tile.first_moment, tile.second_moment});
  StoreWeights(weight, tile);
}

void UpdateInto(const Tile& tile, LogSlot& slot) {
  Compute(tile, {slot.weight, slot.first_moment, slot.second_moment});
}

void WriteBack(const LogSlot& slot, const Tile& tile) {
  StoreWeights(slot.weight, tile);
  std::copy_n(slot.first_moment, tile.size, tile.first_moment);
  std::copy_n(slot.second_moment, tile.size, tile.second_moment);
}

}  // namespace gpumemd::kernels::cpu
