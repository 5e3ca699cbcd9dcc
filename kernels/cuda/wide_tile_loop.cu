#include <variant>

#include "kernels/cuda/update.cuh"

namespace gpumemd::kernels::cuda {

TileLoop WideTileLoop(const AnyPass& pass) {
  return std::visit(
      []<typename Pass>(Pass) -> TileLoop {
        if constexpr (Pass::kTakesCompactState) {
          return TileLoopOf<Pass, WideTeam>();
        } else {
          return {};
        }
      },
      pass);
}

}  // namespace gpumemd::kernels::cuda
