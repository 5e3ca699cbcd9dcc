// One thread's share of a tile: its loads, its arithmetic and its stores.

#ifndef GPUMEMD_KERNELS_CUDA_TASK_CUH_
#define GPUMEMD_KERNELS_CUDA_TASK_CUH_

#include <cstdint>
#include <type_traits>

#include "kernels/cuda/access.cuh"
#include "kernels/tile.h"

namespace gpumemd::kernels::cuda {

// A tile, as the scout hands it to the block.
struct Task {
  TensorEntry tensor;
  TensorDecision decision;
  const void* gradient;
  uint32_t index;
};

// Good to 2 units in the last place, in one instruction each. Compact state is
// far coarser, and moves so few bytes that exact ones would set the pace.
struct QuickMath {
  static __device__ __forceinline__ float Root(float value) {
    float root;
    asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(root) : "f"(value));
    return root;
  }
  static __device__ __forceinline__ float Divide(float a, float b) {
    float inverse;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(b));
    return a * inverse;
  }
};

// What a pass reads and writes of one tensor.
struct Columns {
  Column weight;
  Column master;
  Column gradient;
  Column first_moment;
  Column second_moment;
  Column extra;
  Master master_kind;
};

// With all that kForm implies as constants, so that the compiler drops the code
// for the other forms. Without kMayBeCompact, it drops that for compact state.
template <typename Pass, Form kForm, bool kMayBeCompact>
__device__ __forceinline__ Columns ColumnsOf(const Step& step,
                                             const Task& task) {
  constexpr bool kIsCompact =
      kForm == Form::kCompact || kForm == Form::kCompactBFloat16;
  const auto known = [](FloatType type) {
    if (kForm == Form::kPlain) return FloatType::kFloat32;
    return kForm == Form::kCompactBFloat16 ? FloatType::kBFloat16 : type;
  };
  const auto state = [&](Column column) {
    column.type = known(column.type);
    column.compact = kMayBeCompact && (kIsCompact || column.compact);
    if (kForm != Form::kAny && !column.compact) column.scales = nullptr;
    return column;
  };
  const TensorEntry& tensor = task.tensor;
  const Column extra = ExtraColumn<Pass>(step, tensor);
  Columns columns = {
      {tensor.weight.data, nullptr, known(tensor.weight.type)},
      state(tensor.master),
      {const_cast<void*>(task.gradient), nullptr, known(tensor.gradient_type)},
      state(tensor.first_moment),
      state(tensor.second_moment),
      Pass::kUsesWorkspace ? extra : state(extra),
      tensor.master_kind};
  if (kForm == Form::kPlain) columns.master_kind = Master::kNone;
  if (kIsCompact) {
    const bool has_master =
        kForm == Form::kCompactBFloat16 || tensor.master_kind != Master::kNone;
    columns.master_kind = has_master ? Master::kRemainder : Master::kNone;
    columns.master.scales = nullptr;
  }
  // With no branch between them, the loads are all under way at once.
  __builtin_assume(columns.weight.data != nullptr);
  __builtin_assume(columns.gradient.data != nullptr);
  if (kForm == Form::kCompactBFloat16)
    __builtin_assume(columns.master.data != nullptr);
  if (Pass::kHasSecondMoment) {
    __builtin_assume(columns.first_moment.data != nullptr ||
                     !Pass::kHasFirstMoment);
    __builtin_assume(columns.second_moment.data != nullptr);
  }
  return columns;
}

// The weights as the rule sees them.
template <typename Access>
__device__ __forceinline__ typename Access::Floats PreciseWeights(
    const Columns& columns, Access access,
    const typename Access::Loaded& weight,
    const typename Access::Loaded& master) {
  const Master kind = columns.master_kind;
  if (kind == Master::kNone) return access.Widen(columns.weight, weight);
  typename Access::Floats floats;
  if (kind == Master::kRemainder) {
#pragma unroll
    for (uint32_t i = 0; i < Access::kSize; ++i) {
      floats.values[i] =
          columns.master.compact
              ? JoinShort(BFloat16::Widen(weight.Half(i)), master.SignedByte(i))
              : Join({weight.Half(i), master.Half(i)});
    }
    return floats;
  }
  Column whole = columns.master;
  whole.compact = false;
  floats = access.Widen(whole, master);
  if (kind == Master::kFollowing) {
    WithHalfFormat(columns.weight.type, [&](auto format) {
#pragma unroll
      for (uint32_t i = 0; i < Access::kSize; ++i) {
        floats.values[i] = FollowWeight<decltype(format)>(
            floats.values[i], format.Widen(weight.Half(i)));
      }
    });
  }
  return floats;
}

template <typename Access>
__device__ __forceinline__ void StoreWeights(
    const Columns& columns, Access access,
    const typename Access::Floats& floats, uint32_t draw) {
  if (columns.master_kind != Master::kRemainder) {
    Column whole = columns.master;
    whole.compact = false;
    if (columns.master_kind != Master::kNone) access.Store(whole, floats);
    access.Store(columns.weight, floats);
  } else if (columns.master.compact) {
    typename Access::Words weights;
    typename Access::Words remainders;
#pragma unroll
    for (uint32_t i = 0; i < Access::kSize; ++i) {
      const ShortHalves halves =
          SplitShort(floats.values[i], Dice::Further(draw, Access::Offset(i)));
      weights.values[i] = halves.weight;
      remainders.values[i] = halves.remainder;
    }
    access.StoreUpperHalves(columns.weight.data, weights);
    access.template StoreBytes<1>(columns.master.data, remainders);
  } else {
    Pack<uint16_t, Access::kSize> weights;
    Pack<uint16_t, Access::kSize> remainders;
#pragma unroll
    for (uint32_t i = 0; i < Access::kSize; ++i) {
      const Halves halves = Split(floats.values[i]);
      weights.values[i] = halves.weight;
      remainders.values[i] = halves.remainder;
    }
    access.StoreAs(columns.weight.data, weights);
    access.StoreAs(columns.master.data, remainders);
  }
}

// Updates this thread's elements. If the pass measures, it returns the squares
// of their weights and of their updates.
template <typename Pass, typename Math, typename Access>
__device__ __forceinline__ float2 UpdateElements(const Task& task,
                                                 const Columns& columns,
                                                 Access access) {
  using Loaded = typename Access::Loaded;
  using Floats = typename Access::Floats;
  const auto load = [&](bool wanted, const Column& column) {
    return wanted ? access.Load(column) : Loaded{};
  };
  const Master kind = columns.master_kind;
  const Loaded weight =
      load(Pass::kReadsWeight && kind != Master::kLeading, columns.weight);
  const Loaded master =
      load(Pass::kReadsWeight && kind != Master::kNone, columns.master);
  const Loaded gradient = load(Pass::kReadsGradient, columns.gradient);
  const Loaded first = load(Pass::kHasFirstMoment, columns.first_moment);
  const Loaded second = load(Pass::kHasSecondMoment, columns.second_moment);
  const Loaded extra = load(Pass::kReadsExtra, columns.extra);
  const uint32_t kept =
      access.Kept(task.decision.masked ? task.tensor.mask : nullptr);

  if (Pass::kReadsGradient && task.decision.unscale != 1) {
    Floats unscaled = access.Widen(columns.gradient, gradient);
#pragma unroll
    for (float& value : unscaled.values) value *= task.decision.unscale;
    access.Store(columns.gradient, unscaled);
  }
  Floats w = PreciseWeights(columns, access, weight, master);
  const Floats g = access.Widen(columns.gradient, gradient);
  Floats m = access.Widen(columns.first_moment, first);
  Floats v = access.template Widen<false>(columns.second_moment, second);
  Floats x = access.template Widen<false>(columns.extra, extra);
  const Coefficients coefficients = task.decision.coefficients;
  float2 squares = {};
#pragma unroll
  for (uint32_t i = 0; i < Access::kSize; ++i) {
    const bool keep = (kept >> i & 1) != 0;
    // A dropped element's zeros would send the exact root and division down
    // their slow paths, so it computes on ones.
    const bool ones = std::is_same_v<Math, ExactMath> && !keep;
    const Element next =
        Pass::template Apply<Math>(coefficients,
                                   {w.values[i], ones ? 1 : m.values[i],
                                    ones ? 1 : v.values[i], x.values[i]},
                                   g.values[i]);
    if (Pass::kMeasures && keep) {
      squares.x = fmaf(w.values[i], w.values[i], squares.x);
      squares.y = fmaf(next.weight, next.weight, squares.y);
    }
    w.values[i] = next.weight;
    m.values[i] = next.first_moment;
    v.values[i] = next.second_moment;
    x.values[i] = next.extra;
  }
  if (kept != Access::kAll) {
#pragma unroll
    for (uint32_t i = 0; i < Access::kSize; ++i) {
      if ((kept >> i & 1) != 0) continue;
      w.values[i] = m.values[i] = v.values[i] = x.values[i] = 0;
    }
  }

  const uint32_t draw = access.Draw(DiceOf(task.tensor, task.decision));
  if constexpr (Pass::kWritesWeight) StoreWeights(columns, access, w, draw);
  if constexpr (Pass::kWritesMoments && Pass::kHasFirstMoment) {
    access.Store(columns.first_moment, m, draw);
  }
  if constexpr (Pass::kWritesMoments && Pass::kHasSecondMoment) {
    access.template Store<false>(columns.second_moment, v, draw);
  }
  if constexpr (Pass::kWritesExtra) {
    access.template Store<false>(columns.extra, x, draw);
  }
  return squares;
}

}  // namespace gpumemd::kernels::cuda

#endif  // GPUMEMD_KERNELS_CUDA_TASK_CUH_
