// One thread's share of a tile: its loads, its arithmetic and its stores.

#ifndef GPUMEMD_KERNELS_CUDA_TASK_CUH_
#define GPUMEMD_KERNELS_CUDA_TASK_CUH_

#include <cstdint>

#include "kernels/cuda/access.cuh"
#include "kernels/tile.h"

namespace gpumemd::kernels::cuda {

// A block does one tile at a time, and a thread one quad of it. One more warp,
// the scout, finds the next tile.
inline constexpr uint32_t kTileThreads = kTileElements / 4;
inline constexpr uint32_t kUpdateThreads = kTileThreads + kWarpThreads;
// One block alone leaves memory idle while it waits at its barrier.
inline constexpr uint32_t kUpdateBlocksPerSm = 2;

// A tile, as the scout hands it to the block: one word from each of its lanes.
struct Task {
  TensorEntry tensor;
  TensorDecision decision;
  const void* gradient;
  uint32_t index;
};
static_assert(sizeof(Task) <= kWarpThreads * sizeof(uint64_t));

struct NewValues {
  Quad<float> weight;
  Quad<float> first_moment;
  Quad<float> second_moment;
  float weight_squares;  // Of the old weights, if the pass measures.
};

__device__ __forceinline__ uint32_t QuadStart() { return threadIdx.x * 4; }

__device__ __forceinline__ Column GradientColumn(const Task& task) {
  return {const_cast<void*>(task.gradient), nullptr, task.tensor.gradient_type};
}

// Calls body(access), on the fastest path that the tile allows.
template <typename Body>
__device__ __forceinline__ void WithAccess(const Task& task, Body body) {
  const TensorEntry& tensor = task.tensor;
  const uint64_t tile_start = TileStart(tensor, task.index);
  const uint32_t size = TileSize(tensor, tile_start);
  const uint64_t start = tile_start + QuadStart();
  const Column gradient = GradientColumn(task);
  if (size < kTileElements || !tensor.aligned ||
      !QuadAligned(gradient.data, gradient.type)) {
    body(
        Access<Path::kRagged>{start, static_cast<int32_t>(size - QuadStart())});
  } else if (tensor.plain) {
    body(Access<Path::kPlain>{start, 4});
  } else {
    body(Access<Path::kWhole>{start, 4});
  }
}

template <Path kPath>
__device__ __forceinline__ Master MasterOf(const TensorEntry& tensor,
                                           Access<kPath>) {
  return kPath == Path::kPlain ? Master::kNone : tensor.master_kind;
}

// The weights as the rule sees them.
template <typename Access>
__device__ __forceinline__ Quad<float> PreciseWeights(const TensorEntry& tensor,
                                                      Access access,
                                                      const Loaded& weight,
                                                      const Loaded& master) {
  const Master kind = MasterOf(tensor, access);
  if (kind == Master::kNone) return access.Widen(tensor.weight, weight);
  Quad<float> quad;
  if (kind == Master::kRemainder) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      quad.values[i] =
          Join({HalvesOf(weight).values[i], HalvesOf(master).values[i]});
    }
    return quad;
  }
  quad = access.Widen(tensor.master, master);
  if (kind == Master::kFollowing) {
    WithHalfFormat(tensor.weight.type, [&](auto format) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        quad.values[i] = FollowWeight<decltype(format)>(
            quad.values[i], format.Widen(HalvesOf(weight).values[i]));
      }
    });
  }
  return quad;
}

template <typename Pass, typename Access>
__device__ __forceinline__ void Compute(const Task& task, Access access,
                                        NewValues& next) {
  const TensorEntry& tensor = task.tensor;
  const Master kind = MasterOf(tensor, access);
  const Column gradient_column = GradientColumn(task);
  const auto load = [&](bool wanted, const Column& column) {
    return wanted ? access.Load(column) : Loaded{};
  };
  const Loaded weight = load(kind != Master::kLeading, tensor.weight);
  const Loaded master = load(kind != Master::kNone, tensor.master);
  const Loaded gradient = load(Pass::kReadsGradient, gradient_column);
  const Loaded first = load(Pass::kHasFirstMoment, tensor.first_moment);
  const Loaded second = load(Pass::kHasSecondMoment, tensor.second_moment);
  const uint32_t kept =
      access.count > 0
          ? QuadMask(task.decision.masked ? tensor.mask : nullptr, access.start)
          : 0;

  const Quad<float> w = PreciseWeights(tensor, access, weight, master);
  const Quad<float> g = access.Widen(gradient_column, gradient);
  const Quad<float> m = access.Widen(tensor.first_moment, first);
  const Quad<float> v = access.Widen(tensor.second_moment, second);
  if (Pass::kReadsGradient && task.decision.unscale != 1) {
    Quad<float> unscaled = g;
    for (float& value : unscaled.values) value *= task.decision.unscale;
    access.Store(gradient_column, unscaled);
  }
  next.weight_squares = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const bool keep = (kept >> i & 1) != 0 && i < access.count;
    // A dropped element's zeros would send the square root and the division
    // down their slow paths, so it computes on ones.
    const Element element = Pass::Apply(
        task.decision.coefficients,
        {w.values[i], keep ? m.values[i] : 1, keep ? v.values[i] : 1},
        g.values[i]);
    next.weight.values[i] = keep ? element.weight : 0;
    next.first_moment.values[i] = keep ? element.first_moment : 0;
    next.second_moment.values[i] = keep ? element.second_moment : 0;
    if (Pass::kMeasures && keep) {
      next.weight_squares = fmaf(w.values[i], w.values[i], next.weight_squares);
    }
  }
}

template <typename Access>
__device__ __forceinline__ void StoreWeights(const TensorEntry& tensor,
                                             Access access, Quad<float> quad) {
  const Master kind = MasterOf(tensor, access);
  if (kind != Master::kRemainder) {
    if (kind != Master::kNone) access.Store(tensor.master, quad);
    return access.Store(tensor.weight, quad);
  }
  Quad<uint16_t> weight;
  Quad<uint16_t> remainder;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const Halves halves = Split(quad.values[i]);
    weight.values[i] = halves.weight;
    remainder.values[i] = halves.remainder;
  }
  access.StoreAs(tensor.weight.data, weight);
  access.StoreAs(tensor.master.data, remainder);
}

template <typename Pass, typename Access>
__device__ __forceinline__ void WriteInPlace(const TensorEntry& tensor,
                                             Access access,
                                             const NewValues& next) {
  if constexpr (Pass::kWritesWeight) StoreWeights(tensor, access, next.weight);
  if constexpr (Pass::kWritesMoments && Pass::kHasFirstMoment) {
    access.Store(tensor.first_moment, next.first_moment);
  }
  if constexpr (Pass::kWritesMoments && Pass::kHasSecondMoment) {
    access.Store(tensor.second_moment, next.second_moment);
  }
}

}  // namespace gpumemd::kernels::cuda

#endif  // GPUMEMD_KERNELS_CUDA_TASK_CUH_
