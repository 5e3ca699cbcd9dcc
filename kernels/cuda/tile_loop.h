// The tile loop's kernels, which are compiled apart to be built at once.

#ifndef GPUMEMD_KERNELS_CUDA_TILE_LOOP_H_
#define GPUMEMD_KERNELS_CUDA_TILE_LOOP_H_

#include <cstdint>

#include "kernels/rules/select.h"
#include "kernels/step.h"

namespace gpumemd::kernels::cuda {

struct TileLoop {
  void (*kernel)(Step);  // Null if the team does not run that pass.
  uint32_t threads;
  uint32_t blocks_per_sm;
};

// See teams.cuh.
TileLoop QuadTileLoop(const AnyPass& pass);
TileLoop WideTileLoop(const AnyPass& pass);

}  // namespace gpumemd::kernels::cuda

#endif  // GPUMEMD_KERNELS_CUDA_TILE_LOOP_H_
