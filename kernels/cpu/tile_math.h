// The vectorised arithmetic on one tile.

#ifndef GPUMEMD_KERNELS_CPU_TILE_MATH_H_
#define GPUMEMD_KERNELS_CPU_TILE_MATH_H_

#include <cstdint>

#include "kernels/axpby.h"
#include "kernels/rules/select.h"
#include "kernels/step.h"
#include "kernels/tile.h"

namespace gpumemd::kernels::cpu {

// Of factor * gradient over the span's kept elements: the sum of the squares,
// and the largest magnitude.
TileSums SumSpan(const GradientSpan& span, float factor);

// `index` is a tile of an active tensor.
void UpdateTile(const AnyPass& pass, const Step& step, uint32_t index);

// Returns whether every result is finite.
bool AxpbyTile(const AxpbyOperands& operands, float a, float b, uint64_t start,
               uint32_t size);

}  // namespace gpumemd::kernels::cpu

#endif  // GPUMEMD_KERNELS_CPU_TILE_MATH_H_
