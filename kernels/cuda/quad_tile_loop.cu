#include <variant>

#include "kernels/cuda/update.cuh"

namespace gpumemd::kernels::cuda {

TileLoop QuadTileLoop(const AnyPass& pass) {
  return std::visit(
      []<typename Pass>(Pass) -> TileLoop {
        if constexpr (!Pass::kUsesWorkspace) {
          return TileLoopOf<Pass, QuadTeam>();
        } else {
          return {};
        }
      },
      pass);
}

}  // namespace gpumemd::kernels::cuda
