#include <type_traits>
#include <variant>

#include "kernels/cuda/update.cuh"

namespace gpumemd::kernels::cuda {

TileLoop WideTileLoop(const AnyPass& pass) {
  return std::visit(
      []<typename Pass>(Pass) -> TileLoop {
        // No plan has AMSGrad and compact state together.
        if constexpr (Pass::kTakesCompactState &&
                      !std::is_same_v<Pass, AmsGrad>) {
          return TileLoopOf<Pass, WideTeam>();
        } else {
          return {};
        }
      },
      pass);
}

}  // namespace gpumemd::kernels::cuda
