// The vectorised arithmetic on one tile.

#ifndef GPUMEMD_KERNELS_CPU_TILE_MATH_H_
#define GPUMEMD_KERNELS_CPU_TILE_MATH_H_

#include "kernels/step.h"
#include "kernels/tile.h"

namespace gpumemd::kernels::cpu {

// The sum of (factor * gradient)^2 over the span's kept elements.
double SquaredNorm(const GradientSpan& span, float factor);

void UpdateInPlace(const Tile& tile);
// Computes the tile's new values and leaves the tile as it is.
void UpdateInto(const Tile& tile, LogSlot& slot);
void WriteBack(const LogSlot& slot, const Tile& tile);

}  // namespace gpumemd::kernels::cpu

#endif  // GPUMEMD_KERNELS_CPU_TILE_MATH_H_
