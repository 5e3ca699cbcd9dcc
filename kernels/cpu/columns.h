// A tile's columns as floats, and back.

#ifndef GPUMEMD_KERNELS_CPU_COLUMNS_H_
#define GPUMEMD_KERNELS_CPU_COLUMNS_H_

#include <cstdint>
#include <optional>

#include "kernels/compact.h"
#include "kernels/step.h"

// One build runs on any x86-64, with the widest vectors that it has.
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)
#define GPUMEMD_WIDEST_VECTORS \
  __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define GPUMEMD_WIDEST_VECTORS
#endif

namespace gpumemd::kernels::cpu {

// The elements of a tensor that one tile covers.
struct Extent {
  uint64_t start;
  uint32_t size;
};

// The column's own memory if it is float32, else `buffer`.
inline float* HomeOf(const Column& column, Extent extent, float* buffer) {
  return column.data != nullptr && !column.compact &&
                 column.type == FloatType::kFloat32
             ? static_cast<float*>(column.data) + extent.start
             : buffer;
}

// Which grid a compact column has. Others ignore it.
enum class Sign : uint8_t { kAny, kNonNegative };
// Without dice, compact columns are rounded to the nearest number.
using Rounding = std::optional<Dice>;

// Returns HomeOf, which then holds the values.
float* Load(const Column& column, Extent extent, float* buffer,
            Sign sign = Sign::kAny);
// Does nothing if `values` is the column's own memory.
void Store(const Column& column, Extent extent, const float* values,
           Sign sign = Sign::kAny, Rounding rounding = {});

// The same for the weights as a rule sees them, with their master.
float* LoadWeights(const TensorEntry& tensor, Extent extent, float* buffer);
void StoreWeights(const TensorEntry& tensor, Extent extent, const float* values,
                  Rounding rounding = {});

// `mask` starts at the first of `values`.
void ZeroDropped(const uint8_t* mask, uint32_t size, float* values);

}  // namespace gpumemd::kernels::cpu

#endif  // GPUMEMD_KERNELS_CPU_COLUMNS_H_
