#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <memory>

#include "absl/status/status.h"
#include "kernels/batch_norm/batch_norm.h"
#include "kernels/batch_norm/cuda/passes.cuh"
#include "kernels/cuda/runtime.h"

namespace gpumemd::kernels::batch_norm {
namespace {

// One wave of an H100 for the reductions, whose blocks each end in a merge.
// They are the same on every GPU, so that the order of the sums is too.
constexpr Tuning kReducing = {528, 8, 4};
constexpr Tuning kMapping = {3168, 32, 4};
constexpr int kSmallBlock = 128;

int FullWidth(const Shape& shape) {
  return static_cast<int>(sizeof(uint4) / SizeOf(shape.type));
}

// Calls launch(vector, walk, grid) with the widest vector that fits.
template <typename Launch>
void WithVector(const Shape& shape, std::initializer_list<const void*> tensors,
                const Tuning& tuning, Launch launch) {
  const bool wide =
      Divides(shape, FullWidth(shape)) &&
      std::all_of(tensors.begin(), tensors.end(), [](const void* tensor) {
        return reinterpret_cast<uintptr_t>(tensor) % sizeof(uint4) == 0;
      });
  const Walk walk = PlanWalk(shape, wide ? FullWidth(shape) : 1, tuning);
  const dim3 grid(walk.tiles, walk.parts);
  WithFormat(shape.type, [&](auto format) {
    using Format = decltype(format);
    constexpr int kFull = sizeof(uint4) / sizeof(typename Format::Storage);
    if (wide) {
      launch(Vector<Format, kFull>{}, walk, grid);
    } else {
      launch(Vector<Format, 1>{}, walk, grid);
    }
  });
}

template <typename Pass>
void Merge(const Pass& pass, const Walk& walk, cudaStream_t stream) {
  const int64_t blocks = CeilDivide(pass.shape.channels, kSmallBlock / kWarp);
  MergeKernel<<<blocks, kSmallBlock, 0, stream>>>(
      pass, walk.parts * walk.columns_per_channel);
}

template <typename Pass>
void EnsureCoefficients(const Pass& pass, cudaStream_t stream) {
  if (!NeedsCoefficients(pass)) return;
  const int64_t blocks = CeilDivide(pass.shape.channels, kSmallBlock);
  CoefficientsKernel<<<blocks, kSmallBlock, 0, stream>>>(pass);
}

class CudaKernels final : public Kernels {
 public:
  explicit CudaKernels(int ordinal) : ordinal_(ordinal) {}

  int64_t PartialsPerChannel(const Shape& shape) const override {
    int64_t most = 0;
    for (const int width : {1, FullWidth(shape)}) {
      if (!Divides(shape, width)) continue;
      const Walk walk = PlanWalk(shape, width, kReducing);
      most = std::max(most, walk.parts * walk.columns_per_channel);
    }
    return most;
  }

  absl::Status Measure(const Forward& pass,
                       cudaStream_t stream) const override {
    return Queue([&] {
      WithVector(pass.shape, {pass.input}, kReducing,
                 [&](auto vector, const Walk& walk, dim3 grid) {
                   MeasureKernel<decltype(vector)>
                       <<<grid, kThreads, 0, stream>>>(pass, walk);
                   Merge(pass, walk, stream);
                 });
    });
  }

  absl::Status Normalize(const Forward& pass,
                         cudaStream_t stream) const override {
    return Queue([&] {
      EnsureCoefficients(pass, stream);
      WithVector(pass.shape, {pass.input, pass.residual, pass.output}, kMapping,
                 [&](auto vector, const Walk& walk, dim3 grid) {
                   NormalizeKernel<decltype(vector)>
                       <<<grid, kThreads, 0, stream>>>(pass, walk);
                 });
    });
  }

  absl::Status Sum(const Backward& pass, cudaStream_t stream) const override {
    return Queue([&] {
      WithVector(pass.shape,
                 {pass.input, pass.output_gradient, pass.relu_output},
                 kReducing, [&](auto vector, const Walk& walk, dim3 grid) {
                   SumKernel<decltype(vector)>
                       <<<grid, kThreads, 0, stream>>>(pass, walk);
                   Merge(pass, walk, stream);
                 });
    });
  }

  absl::Status Propagate(const Backward& pass,
                         cudaStream_t stream) const override {
    return Queue([&] {
      EnsureCoefficients(pass, stream);
      WithVector(pass.shape,
                 {pass.input, pass.output_gradient, pass.relu_output,
                  pass.input_gradient, pass.residual_gradient},
                 kMapping, [&](auto vector, const Walk& walk, dim3 grid) {
                   PropagateKernel<decltype(vector)>
                       <<<grid, kThreads, 0, stream>>>(pass, walk);
                 });
    });
  }

 private:
  template <typename Launches>
  absl::Status Queue(Launches launches) const {
    return cuda::OnDevice(ordinal_, "queue a batch norm", [&] {
      launches();
      return cudaGetLastError();
    });
  }

  int ordinal_;
};

}  // namespace

std::unique_ptr<Kernels> MakeCudaKernels(int ordinal) {
  return std::make_unique<CudaKernels>(ordinal);
}

}  // namespace gpumemd::kernels::batch_norm
