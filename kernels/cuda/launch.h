#ifndef GPUMEMD_KERNELS_CUDA_LAUNCH_H_
#define GPUMEMD_KERNELS_CUDA_LAUNCH_H_

#include <cstdint>
#include <string_view>

#include "absl/status/status.h"
#include "kernels/cuda/runtime.h"

namespace gpumemd::kernels::cuda {

struct LaunchGrid {
  dim3 blocks;
  dim3 threads;
  cudaStream_t stream;
};

// Does nothing for an empty grid. `action` completes "CUDA failed to ...".
template <typename... Arguments>
absl::Status Launch(int ordinal, std::string_view action,
                    void (*kernel)(Arguments...), LaunchGrid grid,
                    Arguments... arguments) {
  if (grid.blocks.x == 0 || grid.blocks.y == 0) return absl::OkStatus();
  void* pointers[] = {static_cast<void*>(&arguments)...};
  return OnDevice(ordinal, action, [&] {
    return cudaLaunchKernel(reinterpret_cast<const void*>(kernel), grid.blocks,
                            grid.threads, pointers, 0, grid.stream);
  });
}

}  // namespace gpumemd::kernels::cuda

#endif  // GPUMEMD_KERNELS_CUDA_LAUNCH_H_
