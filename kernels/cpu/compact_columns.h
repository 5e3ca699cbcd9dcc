// The compact columns of a tile as floats, and back. columns.h has the
// contracts. An extent starts at a multiple of kCompactGroup.

#ifndef GPUMEMD_KERNELS_CPU_COMPACT_COLUMNS_H_
#define GPUMEMD_KERNELS_CPU_COMPACT_COLUMNS_H_

#include "kernels/cpu/columns.h"

namespace gpumemd::kernels::cpu {

void LoadCodes(const Column& column, Extent extent, Sign sign, float* values);
void StoreCodes(const Column& column, Extent extent, Sign sign,
                const float* values, Rounding rounding);

// For bfloat16 weights with remainders of 8 bits.
void LoadShortHalves(const TensorEntry& tensor, Extent extent, float* values);
void StoreShortHalves(const TensorEntry& tensor, Extent extent,
                      const float* values, Rounding rounding);

}  // namespace gpumemd::kernels::cpu

#endif  // GPUMEMD_KERNELS_CPU_COMPACT_COLUMNS_H_
