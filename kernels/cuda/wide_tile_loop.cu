#include <variant>

#include "kernels/cuda/update.cuh"

namespace gpumemd::kernels::cuda {

template <int B, bool P>
struct Tuned : WideTeam {
  static constexpr uint32_t kBlocksPerSm = B;
  static constexpr bool kPrefetches = P;
};  // TUNING
TileLoop WideTileLoop(const AnyPass& pass) {
  return std::visit(
      []<typename Pass>(Pass) -> TileLoop {
        if constexpr (Pass::kTakesCompactState) {
          if constexpr (std::is_same_v<Pass, Adam> ||
                        Pass::kUsesWorkspace) {  // TUNING
            const char* t = getenv("T_TEAM");
            const int v = t ? atoi(t) : 0;
            if (v == 1) return TileLoopOf<Pass, Tuned<4, false>>();
            if (v == 2) return TileLoopOf<Pass, Tuned<3, true>>();
            if constexpr (Pass::kUsesWorkspace)
              if (v == 3) return TileLoopOf<Pass, Tuned<5, true>>();
          }
          return TileLoopOf<Pass, WideTeam>();
        } else {
          return {};
        }
      },
      pass);
}

}  // namespace gpumemd::kernels::cuda
