#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <variant>

#include "absl/status/status.h"
#include "kernels/cuda/axpby.cuh"
#include "kernels/cuda/decide.cuh"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/runtime.h"
#include "kernels/cuda/scan.cuh"
#include "kernels/cuda/tile_loop.h"
#include "kernels/kernels.h"
#include "kernels/mask.h"

namespace gpumemd::kernels {
namespace cuda {
namespace {

constexpr uint32_t kThreads = 256;

__global__ void SetMaskKernel(TensorEntry tensor, const uint8_t* mask) {
  const uint64_t byte = uint64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (byte * 8 < tensor.size) SetMaskByte(tensor, mask, byte);
}

__global__ void LossScaleKernel(LossScale* state, LossScaleOptions options) {
  *state = NextLossScale(*state, options);
}

uint32_t BlocksFor(uint64_t items, uint32_t threads) {
  return static_cast<uint32_t>((items + threads - 1) / threads);
}

TileLoop ChooseTileLoop(const AnyPass& pass, bool compact) {
  const TileLoop quads = QuadTileLoop(pass);
  return compact || quads.kernel == nullptr ? WideTileLoop(pass) : quads;
}

// CUDA would otherwise load each kernel at its first use, and stall that step.
template <typename... Passes>
cudaError_t LoadKernels(const std::variant<Passes...>& /*passes*/) {
  cudaError_t error = cudaSuccess;
  const auto load = [&error](auto*... kernels) {
    for (const void* kernel : {reinterpret_cast<const void*>(kernels)...}) {
      cudaFuncAttributes attributes;
      if (error != cudaSuccess || kernel == nullptr) continue;
      error = cudaFuncGetAttributes(&attributes, kernel);
    }
  };
  load(ScanKernel, TotalKernel, SumTensorsKernel, DecideKernel, AdaptKernel,
       SetMaskKernel, LossScaleKernel, QuadTileLoop(Passes{}).kernel...,
       WideTileLoop(Passes{}).kernel...);
  return error;
}

class CudaKernels final : public Kernels {
 public:
  CudaKernels(int ordinal, uint32_t multiprocessors)
      : ordinal_(ordinal), multiprocessors_(multiprocessors) {}

  absl::Status Run(Pass pass, const Step& step, Stream stream) const override {
    const auto small = [&](void (*kernel)(Step), uint32_t blocks) {
      return Launch(ordinal_, "prepare the step", kernel,
                    {blocks, kDecideThreads, stream}, step);
    };
    const uint32_t by_tensor = BlocksFor(step.tensor_count, kDecideThreads);
    switch (pass) {
      case Pass::kScan:
        return Launch(ordinal_, "scan the gradients", ScanKernel,
                      {NormParts(step), kScanThreads, stream}, step);
      case Pass::kTotal:
        return small(TotalKernel, 1);
      case Pass::kLargest:
        return small(LargestKernel, 1);
      case Pass::kSumTensors:
        return small(SumTensorsKernel, step.tensor_count);
      case Pass::kDecide:
        return small(DecideKernel, std::max(by_tensor, 1U));
      case Pass::kAdapt:
        break;
    }
    return small(AdaptKernel, by_tensor);
  }

  absl::Status Update(const AnyPass& pass, const Step& step,
                      Stream stream) const override {
    const TileLoop loop = ChooseTileLoop(pass, step.compact);
    const uint32_t blocks =
        std::clamp(step.range.end_tile - step.range.first_tile, 1U,
                   multiprocessors_ * loop.blocks_per_sm);
    return Launch(ordinal_, "update the weights", loop.kernel,
                  {blocks, loop.threads, stream}, step);
  }

  absl::Status SetMask(const TensorEntry& tensor, const uint8_t* mask,
                       Stream stream) const override {
    return Launch(ordinal_, "set a mask", SetMaskKernel,
                  {BlocksFor(tensor.size, kThreads * 8), kThreads, stream},
                  tensor, mask);
  }

  absl::Status Axpby(const Step& sizes, const AxpbyInput& input,
                     Stream stream) const override {
    // Several waves even out the SMs' speeds.
    const uint32_t blocks =
        std::min(sizes.tile_count, multiprocessors_ * kAxpbyBlocksPerSm * 16);
    return Launch(ordinal_, "scale the tensors", AxpbyKernel,
                  {blocks, kAxpbyThreads, stream}, sizes, input);
  }

  absl::Status UpdateLossScale(LossScale* state,
                               const LossScaleOptions& options,
                               Stream stream) const override {
    return Launch(ordinal_, "update the loss scale", LossScaleKernel,
                  {1, 1, stream}, state, options);
  }

 private:
  int ordinal_;
  uint32_t multiprocessors_;
};

}  // namespace
}  // namespace cuda

absl::StatusOr<std::unique_ptr<Kernels>> MakeCudaKernels(int ordinal) {
  int multiprocessors = 0;
  absl::Status status = cuda::OnDevice(ordinal, "open the GPU", [&] {
    const cudaError_t error = cudaDeviceGetAttribute(
        &multiprocessors, cudaDevAttrMultiProcessorCount, ordinal);
    return error != cudaSuccess ? error : cuda::LoadKernels(AnyPass{});
  });
  if (!status.ok()) return status;
  return std::unique_ptr<Kernels>(
      std::make_unique<cuda::CudaKernels>(ordinal, multiprocessors));
}

}  // namespace gpumemd::kernels
