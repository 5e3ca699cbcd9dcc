#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <string_view>

#include "absl/status/status.h"
#include "kernels/cuda/runtime.h"
#include "kernels/cuda/scan.cuh"
#include "kernels/cuda/update.cuh"
#include "kernels/kernels.h"
#include "kernels/prune.h"

namespace gpumemd::kernels {
namespace cuda {
namespace {

constexpr uint32_t kThreads = 256;

__global__ void PruneKernel(TensorEntry tensor, uint64_t stride) {
  const uint64_t byte = uint64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (byte * 8 >= tensor.size) return;
  WithFormat(tensor.type, [&](auto format) {
    PruneByte<decltype(format)>(tensor, stride, byte);
  });
}

__global__ void CopyKernel(const CopyRange* ranges) {
  const CopyRange range = ranges[blockIdx.x];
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

__global__ void StoreWordKernel(uint64_t* word, uint64_t value) {
  *word = value;
}

uint32_t BlocksFor(uint64_t items, uint32_t threads) {
  return static_cast<uint32_t>((items + threads - 1) / threads);
}

// CUDA loads a kernel at its first use, which a standby cannot wait for.
cudaError_t LoadKernels() {
  const auto address = [](auto* kernel) {
    return reinterpret_cast<const void*>(kernel);
  };
  for (const void* kernel :
       {address(ScanKernel), address(DecideKernel), address(UpdateKernel<true>),
        address(UpdateKernel<false>), address(ReplayKernel),
        address(PruneKernel), address(CopyKernel), address(StoreWordKernel)}) {
    cudaFuncAttributes attributes;
    const cudaError_t error = cudaFuncGetAttributes(&attributes, kernel);
    if (error != cudaSuccess) return error;
  }
  return cudaSuccess;
}

class CudaKernels final : public Kernels {
 public:
  CudaKernels(int ordinal, uint32_t multiprocessors)
      : ordinal_(ordinal), multiprocessors_(multiprocessors) {}

  absl::Status Scan(const Step& step, Stream stream) const override {
    return Launch("scan the gradients", ScanKernel,
                  {NormParts(step), kScanThreads, stream}, step);
  }

  absl::Status Decide(const Step& step, Stream stream) const override {
    const uint32_t blocks = BlocksFor(step.tensor_count, kDecideThreads);
    return Launch("prepare the step", DecideKernel,
                  {std::max(blocks, 1U), kDecideThreads, stream}, step);
  }

  absl::Status Update(const Step& step, const RedoLog& log,
                      Stream stream) const override {
    const bool logged = log.writers != nullptr;
    const uint32_t resident =
        std::min(multiprocessors_ * kUpdateBlocksPerSm, kLogWriters);
    return Launch(
        "update the weights", logged ? UpdateKernel<true> : UpdateKernel<false>,
        {std::clamp(step.tile_count, 1U, resident), kUpdateThreads, stream},
        step, log);
  }

  absl::Status Replay(const Step& step, const RedoLog& log,
                      Stream stream) const override {
    return Launch("replay the log", ReplayKernel,
                  {kLogWriters, kTileThreads, stream}, step, log);
  }

  absl::Status Prune(const TensorEntry& tensor, uint64_t stride,
                     Stream stream) const override {
    return Launch("prune", PruneKernel,
                  {BlocksFor(tensor.size, kThreads * 8), kThreads, stream},
                  tensor, stride);
  }

  absl::Status Copy(const CopyRange* ranges, uint32_t count,
                    Stream stream) const override {
    return Launch("copy buffers", CopyKernel, {count, kThreads, stream},
                  ranges);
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
