// The kernels: four that pass over the tensor, and the small ones between.

#ifndef GPUMEMD_KERNELS_BATCH_NORM_CUDA_PASSES_CUH_
#define GPUMEMD_KERNELS_BATCH_NORM_CUDA_PASSES_CUH_

#include <cuda_bf16.h>

#include <cstdint>
#include <type_traits>

#include "kernels/batch_norm/cuda/tally.cuh"
#include "kernels/batch_norm/cuda/walk.cuh"
#include "kernels/batch_norm/formulas.h"

namespace gpumemd::kernels::batch_norm {

// kCount elements, held as loaded: in the fewest registers.
template <typename Format, int kCount>
struct Vector {
  using Storage = typename Format::Storage;
  using Bits = std::conditional_t<kCount == 1, Storage, uint4>;
  struct Elements {
    Storage values[kCount];
  };
  static constexpr int kWidth = kCount;

  static __device__ Vector Load(const void* tensor, int64_t at) {
    return {__ldg(static_cast<const Bits*>(tensor) + at)};
  }
  static __device__ void Store(void* tensor, int64_t at,
                               const float (&values)[kCount]) {
    Elements narrow;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if constexpr (std::is_same_v<Format, BFloat16>) {
        narrow.values[i] = __bfloat16_as_ushort(__float2bfloat16(values[i]));
      } else {
        narrow.values[i] = Format::Narrow(values[i]);
      }
    }
    static_cast<Bits*>(tensor)[at] = BitCast<Bits>(narrow);
  }
  __device__ float operator[](int i) const {
    return Format::Widen(BitCast<Elements>(bits).values[i]);
  }

  Bits bits;
};

template <typename V>
__global__ void __launch_bounds__(kThreads, 4)
    MeasureKernel(Forward pass, Walk walk) {
  if (blockIdx.x + blockIdx.y + threadIdx.x == 0 && pass.batches != nullptr) {
    ++*pass.batches;
  }
  const Cursor cursor(walk);
  Tally<V::kWidth, true> tally = {};
  uint32_t count = 0;
  Traverse<V::kWidth == 1 ? 8 : 4>(
      walk, cursor, [&](int64_t at) { return V::Load(pass.input, at); },
      [&](int64_t, const V& x) {
        const float share = __fdividef(1, static_cast<float>(++count));
#pragma unroll
        for (int i = 0; i < V::kWidth; ++i) {
          Observe(x[i], share, tally.first[i], tally.second[i]);
        }
      });
  tally.count = static_cast<float>(count);
  Publish(tally, walk, pass.partials);
}

template <typename V>
__global__ void __launch_bounds__(kThreads, 3)
    NormalizeKernel(Forward pass, Walk walk) {
  const Cursor cursor(walk);
  if (cursor.at() >= walk.end) return;
  Coefficients k[V::kWidth];
  cursor.ReadChannels(
      walk, [&](int64_t channel) { return pass.coefficients[channel]; }, k);
  struct Loaded {
    V x, residual;
  };
  // Any deeper, and the coefficients of eight channels spill from registers.
  constexpr int kDepth = V::kWidth == 8 ? 3 : 4;
  Traverse<V::kWidth == 1 ? 8 : kDepth>(
      walk, cursor,
      [&](int64_t at) {
        return Loaded{V::Load(pass.input, at), pass.residual != nullptr
                                                   ? V::Load(pass.residual, at)
                                                   : V{}};
      },
      [&](int64_t at, const Loaded& loaded) {
        float y[V::kWidth];
#pragma unroll
        for (int i = 0; i < V::kWidth; ++i) {
          y[i] = Normalized(loaded.x[i], k[i]) + loaded.residual[i];
          if (pass.relu) y[i] = Relu(y[i]);
        }
        V::Store(pass.output, at, y);
      });
}

template <typename V>
struct BackwardInputs {
  V x, output_gradient, output;

  static __device__ BackwardInputs Load(const Backward& pass, int64_t at) {
    return {V::Load(pass.input, at), V::Load(pass.output_gradient, at),
            pass.relu_output != nullptr ? V::Load(pass.relu_output, at) : V{}};
  }
  __device__ float Gradient(const Backward& pass, int i) const {
    return pass.relu_output != nullptr
               ? ThroughRelu(output_gradient[i], output[i])
               : output_gradient[i];
  }
};

template <typename V>
__global__ void __launch_bounds__(kThreads, 4)
    SumKernel(Backward pass, Walk walk) {
  const Cursor cursor(walk);
  float mean[V::kWidth] = {};
  if (cursor.at() < walk.end) {
    cursor.ReadChannels(
        walk, [&](int64_t channel) { return pass.saved[channel].mean; }, mean);
  }
  Tally<V::kWidth, false> tally = {};
  Traverse<V::kWidth == 1 ? 4 : 2>(
      walk, cursor,
      [&](int64_t at) { return BackwardInputs<V>::Load(pass, at); },
      [&](int64_t, const BackwardInputs<V>& loaded) {
#pragma unroll
        for (int i = 0; i < V::kWidth; ++i) {
          const float g = loaded.Gradient(pass, i);
          tally.first[i] += g;
          tally.second[i] += g * (loaded.x[i] - mean[i]);
        }
      });
  Publish(tally, walk, pass.partials);
}

template <typename V>
__global__ void __launch_bounds__(kThreads, 3)
    PropagateKernel(Backward pass, Walk walk) {
  const Cursor cursor(walk);
  if (cursor.at() >= walk.end) return;
  Coefficients k[V::kWidth];
  cursor.ReadChannels(
      walk, [&](int64_t channel) { return pass.coefficients[channel]; }, k);
  Traverse<V::kWidth == 1 ? 4 : 2>(
      walk, cursor,
      [&](int64_t at) { return BackwardInputs<V>::Load(pass, at); },
      [&](int64_t at, const BackwardInputs<V>& loaded) {
        float g[V::kWidth];
#pragma unroll
        for (int i = 0; i < V::kWidth; ++i) g[i] = loaded.Gradient(pass, i);
        if (pass.residual_gradient != nullptr) {
          V::Store(pass.residual_gradient, at, g);
        }
        if (pass.input_gradient == nullptr) return;
#pragma unroll
        for (int i = 0; i < V::kWidth; ++i) {
          g[i] = InputGradient(g[i], loaded.x[i], k[i]);
        }
        V::Store(pass.input_gradient, at, g);
      });
}

__device__ __forceinline__ double WarpSum(double value) {
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value += __shfl_down_sync(kWholeWarp, value, distance);
  }
  return value;
}

// A warp adds up each channel's `count` partials.
template <typename Pass>
__global__ void MergeKernel(Pass pass, int64_t count) {
  const int64_t channel =
      (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) / kWarp;
  if (channel >= pass.shape.channels) return;
  const uint32_t lane = threadIdx.x % kWarp;
  const Partial* partials = pass.partials + channel * count;
  if constexpr (std::is_same_v<Pass, Forward>) {
    const Channel held = ReadChannel(pass, channel);
    MomentsAbout sum = {partials[0].first};
#pragma unroll 8
    for (int64_t i = lane; i < count; i += kWarp) {
      const Partial part = partials[i];
      sum.Add({part.count, part.first, part.second});
    }
    sum = {sum.origin, WarpSum(sum.count), WarpSum(sum.deviations),
           WarpSum(sum.squares)};
    if (lane == 0) EndMeasure(pass, channel, held, sum.Total());
  } else {
    GradientSums sums = {};
#pragma unroll 8
    for (int64_t i = lane; i < count; i += kWarp) {
      const Partial part = partials[i];
      sums = {sums.plain + part.first, sums.centred + part.second};
    }
    sums = {WarpSum(sums.plain), WarpSum(sums.centred)};
    if (lane == 0) EndSum(pass, channel, sums);
  }
}

template <typename Pass>
__global__ void CoefficientsKernel(Pass pass) {
  const int64_t channel = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (channel < pass.shape.channels) MakeCoefficients(pass, channel);
}

}  // namespace gpumemd::kernels::batch_norm

#endif  // GPUMEMD_KERNELS_BATCH_NORM_CUDA_PASSES_CUH_
