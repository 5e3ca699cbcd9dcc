#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <string_view>

#include "absl/status/status.h"
#include "kernels/cuda/axpby.cuh"
#include "kernels/cuda/decide.cuh"
#include "kernels/cuda/runtime.h"
#include "kernels/cuda/scan.cuh"
#include "kernels/cuda/update.cuh"
#include "kernels/kernels.h"
#include "kernels/mask.h"

namespace gpumemd::kernels {
namespace cuda {
namespace {

constexpr uint32_t kThreads = 256;
constexpr uint32_t kCopyPiece = 16 << 10;

__global__ void SetMaskKernel(TensorEntry tensor, const uint8_t* mask,
                              Gate gate) {
  if (IsClosed(gate)) return;
  const uint64_t byte = uint64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (byte * 8 < tensor.size) SetMaskByte(tensor, mask, byte);
}

__global__ void LossScaleKernel(LossScale* state, LossScaleOptions options) {
  *state = NextLossScale(*state, options);
}

__device__ void CopyByBlock(CopyRange range) {
  auto* to = static_cast<char*>(range.destination);
  const auto* from = static_cast<const char*>(range.source);
  const bool aligned = QuadAligned(reinterpret_cast<const float*>(to)) &&
                       QuadAligned(reinterpret_cast<const float*>(from));
  const uint64_t vectors = aligned ? range.bytes / sizeof(uint4) : 0;
#pragma unroll 4
  for (uint64_t i = threadIdx.x; i < vectors; i += kThreads) {
    reinterpret_cast<uint4*>(to)[i] =
        from != nullptr ? __ldg(reinterpret_cast<const uint4*>(from) + i)
                        : uint4{};
  }
  for (uint64_t i = vectors * sizeof(uint4) + threadIdx.x; i < range.bytes;
       i += kThreads) {
    to[i] = from != nullptr ? from[i] : char{};
  }
}

__global__ void CopyKernel(const CopyRange* ranges, Gate gate) {
  if (!IsClosed(gate)) CopyByBlock(ranges[blockIdx.x]);
}

__global__ void CopyOneKernel(CopyRange range, Gate gate) {
  if (IsClosed(gate)) return;
  const uint64_t at = uint64_t{blockIdx.x} * kCopyPiece;
  const auto* source = static_cast<const char*>(range.source);
  CopyByBlock({static_cast<char*>(range.destination) + at,
               source != nullptr ? source + at : nullptr,
               range.bytes - at < kCopyPiece ? range.bytes - at : kCopyPiece});
}

// One block.
__global__ void VoteKernel(Tally tally) {
  const bool all_voted =
      __syncthreads_and(AllVoted(tally, threadIdx.x, kThreads) ? 1 : 0) != 0;
  if (threadIdx.x == 0 && Conclude(tally, all_voted)) *tally.word = tally.value;
}

__global__ void StoreWordKernel(uint64_t* word, uint64_t value) {
  *word = value;
}

uint32_t BlocksFor(uint64_t items, uint32_t threads) {
  return static_cast<uint32_t>((items + threads - 1) / threads);
}

using TileKernel = void (*)(Step, RedoLog);

template <bool kLogged>
TileKernel UpdateKernelOf(Rule rule) {
  return WithUpdatePass<kLogged>(rule, [](auto pass) -> TileKernel {
    return UpdateKernel<decltype(pass), kLogged>;
  });
}

TileKernel LambNormsKernel(bool logged) {
  return logged ? UpdateKernel<LambNorms<false>, false>
                : UpdateKernel<LambNorms<true>, false>;
}

// CUDA loads a kernel at its first use, which a standby cannot wait for.
cudaError_t LoadKernels() {
  cudaError_t error = cudaSuccess;
  const auto load = [&error](auto*... kernels) {
    for (const void* kernel : {reinterpret_cast<const void*>(kernels)...}) {
      cudaFuncAttributes attributes;
      if (error != cudaSuccess) return;
      error = cudaFuncGetAttributes(&attributes, kernel);
    }
  };
  load(ScanKernel, TotalKernel, SumTensorsKernel, DecideKernel, AdaptKernel,
       LambNormsKernel(true), ReplayKernel, SetMaskKernel, LossScaleKernel,
       CopyKernel, CopyOneKernel, VoteKernel, StoreWordKernel);
  for (const Rule rule :
       {Rule::kAdam, Rule::kSgd, Rule::kLamb, Rule::kAdagrad}) {
    load(UpdateKernelOf<true>(rule));
  }
  return error;
}

class CudaKernels final : public Kernels {
 public:
  CudaKernels(int ordinal, uint32_t multiprocessors)
      : ordinal_(ordinal), multiprocessors_(multiprocessors) {}

  absl::Status Run(Pass pass, const Step& step, Stream stream) const override {
    const auto small = [&](void (*kernel)(Step), uint32_t blocks) {
      return Launch("prepare the step", kernel,
                    {blocks, kDecideThreads, stream}, step);
    };
    const uint32_t by_tensor = BlocksFor(step.tensor_count, kDecideThreads);
    switch (pass) {
      case Pass::kScan:
        return Launch("scan the gradients", ScanKernel,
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
        return small(AdaptKernel, by_tensor);
      case Pass::kLambNorms:
        break;
    }
    return Launch("measure the update", LambNormsKernel(step.logged),
                  TileGrid(step, stream), step, RedoLog{});
  }

  absl::Status Update(const Step& step, const RedoLog& log,
                      Stream stream) const override {
    return Launch("update the weights",
                  step.logged ? UpdateKernelOf<true>(step.rule)
                              : UpdateKernelOf<false>(step.rule),
                  TileGrid(step, stream), step, log);
  }

  absl::Status Replay(const Step& step, const RedoLog& log,
                      Stream stream) const override {
    return Launch("replay the log", ReplayKernel,
                  {kLogWriters, kTileThreads, stream}, step, log);
  }

  absl::Status SetMask(const TensorEntry& tensor, const uint8_t* mask,
                       Gate gate, Stream stream) const override {
    return Launch("set a mask", SetMaskKernel,
                  {BlocksFor(tensor.size, kThreads * 8), kThreads, stream},
                  tensor, mask, gate);
  }

  absl::Status Axpby(const Step& sizes, const AxpbyInput& input,
                     Stream stream) const override {
    // Several waves even out the SMs' speeds.
    const uint32_t blocks =
        std::min(sizes.tile_count, multiprocessors_ * kAxpbyBlocksPerSm * 16);
    return Launch("scale the tensors", AxpbyKernel,
                  {blocks, kAxpbyThreads, stream}, sizes, input);
  }

  absl::Status UpdateLossScale(LossScale* state,
                               const LossScaleOptions& options,
                               Stream stream) const override {
    return Launch("update the loss scale", LossScaleKernel, {1, 1, stream},
                  state, options);
  }

  absl::Status Copy(const CopyRange* ranges, uint32_t count, Gate gate,
                    Stream stream) const override {
    return Launch("copy buffers", CopyKernel, {count, kThreads, stream}, ranges,
                  gate);
  }

  absl::Status CopyOne(const CopyRange& range, Gate gate,
                       Stream stream) const override {
    return Launch("prepare the commit", CopyOneKernel,
                  {BlocksFor(range.bytes, kCopyPiece), kThreads, stream}, range,
                  gate);
  }

  absl::Status Vote(const Tally& tally, Stream stream) const override {
    return Launch("count the votes", VoteKernel, {1, kThreads, stream}, tally);
  }

  absl::Status StoreWord(uint64_t* word, uint64_t value,
                         Stream stream) const override {
    return Launch("mark the step", StoreWordKernel, {1, 1, stream}, word,
                  value);
  }

 private:
  struct Grid {
    uint32_t blocks;
    uint32_t threads;
    Stream stream;
  };

  Grid TileGrid(const Step& step, Stream stream) const {
    const uint32_t resident =
        std::min(multiprocessors_ * kUpdateBlocksPerSm, kLogWriters);
    return {std::clamp(step.tile_count, 1U, resident), kUpdateThreads, stream};
  }

  template <typename... Arguments>
  absl::Status Launch(std::string_view action, void (*kernel)(Arguments...),
                      Grid grid, Arguments... arguments) const {
    if (grid.blocks == 0) return absl::OkStatus();
    void* pointers[] = {static_cast<void*>(&arguments)...};
    return OnDevice(ordinal_, action, [&] {
      return cudaLaunchKernel(reinterpret_cast<const void*>(kernel),
                              grid.blocks, grid.threads, pointers, 0,
                              grid.stream);
    });
  }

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
    return error != cudaSuccess ? error : cuda::LoadKernels();
  });
  if (!status.ok()) return status;
  return std::unique_ptr<Kernels>(
      std::make_unique<cuda::CudaKernels>(ordinal, multiprocessors));
}

}  // namespace gpumemd::kernels
