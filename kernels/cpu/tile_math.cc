#include "kernels/cpu/tile_math.h"

#include <algorithm>
#include <cstdint>
#include <variant>

#include "kernels/cpu/columns.h"
#include "kernels/rules/select.h"

namespace gpumemd::kernels::cpu {
namespace {

struct Floats {
  float* weight;
  float* first_moment;
  float* second_moment;
};

// `out` may be `in`.
template <typename Pass>
GPUMEMD_PORTABLE void ApplyEach(Coefficients coefficients, Floats in,
                                const float* gradient, uint32_t size,
                                Floats out) {
#pragma GCC ivdep
  for (uint32_t i = 0; i < size; ++i) {
    const Element next = Pass::Apply(
        coefficients,
        {in.weight[i], Pass::kHasFirstMoment ? in.first_moment[i] : 0,
         Pass::kHasSecondMoment ? in.second_moment[i] : 0},
        Pass::kReadsGradient ? gradient[i] : 0);
    out.weight[i] = next.weight;
    if constexpr (Pass::kHasFirstMoment && Pass::kReadsGradient) {
      out.first_moment[i] = next.first_moment;
    }
    if constexpr (Pass::kHasSecondMoment && Pass::kReadsGradient) {
      out.second_moment[i] = next.second_moment;
    }
  }
}

using AnyPass = std::variant<Adam, Momentum, Adagrad, LambNorms, LambWeights>;

template <typename... Passes, typename... Arguments>
GPUMEMD_PORTABLE void ApplyHeld(const std::variant<Passes...>& pass,
                                const Arguments&... arguments) {
  ((std::holds_alternative<Passes>(pass) ? ApplyEach<Passes>(arguments...)
                                         : void()),
   ...);
}

// No template, since Clang cannot clone one for each vector width.
GPUMEMD_WIDEST_VECTORS void Apply(AnyPass pass, Coefficients coefficients,
                                  Floats in, const float* gradient,
                                  uint32_t size, Floats out) {
  ApplyHeld(pass, coefficients, in, gradient, size, out);
}

// Of factor * values: the sum of the squares, and the largest magnitude.
GPUMEMD_WIDEST_VECTORS TileSums Sum(const float* values, uint32_t size,
                                    float factor) {
  // A fixed number of lanes gives the same sum at every vector width.
  constexpr uint32_t kLanes = 32;
  float lanes[kLanes] = {};
  const uint32_t whole = size / kLanes * kLanes;
  for (const float* row = values; row != values + whole; row += kLanes) {
    for (uint32_t i = 0; i < kLanes; ++i) {
      lanes[i] += (row[i] * factor) * (row[i] * factor);
    }
  }
  for (uint32_t i = whole; i < size; ++i) {
    lanes[i - whole] += (values[i] * factor) * (values[i] * factor);
  }
  double sum = 0;
  for (const float lane : lanes) sum += lane;
  uint32_t largest = 0;
  for (uint32_t i = 0; i < size; ++i) {
    largest = std::max(largest, MagnitudeBits(values[i]));
  }
  return {sum, BitCast<float>(largest) * factor};
}

TileSums SumKept(const float* values, const uint8_t* mask, uint32_t size,
                 float factor) {
  if (mask == nullptr) return Sum(values, size, factor);
  float kept[kTileElements];
  std::copy_n(values, size, kept);
  ZeroDropped(mask, size, kept);
  return Sum(kept, size, factor);
}

GPUMEMD_WIDEST_VECTORS bool Combine(float a, const float* x, float b,
                                    const float* y, uint32_t size, float* out) {
  uint32_t largest = 0;
#pragma GCC ivdep
  for (uint32_t i = 0; i < size; ++i) {
    out[i] = y != nullptr ? a * x[i] + b * y[i] : a * x[i];
    largest = std::max(largest, MagnitudeBits(out[i]));
  }
  return IsFinite(BitCast<float>(largest));
}

// One tile, with room to widen its columns.
class Tile {
 public:
  Tile(const Step& step, uint32_t index)
      : step_(step),
        owner_(step.tile_owners[index]),
        tensor_(step.tensors[owner_]),
        extent_{TileStart(tensor_, index),
                TileSize(tensor_, TileStart(tensor_, index))} {}

  // In the tensor's own memory where that is float32.
  template <typename Pass>
  Floats Read() {
    Floats in = {LoadWeights(tensor_, extent_, widened_.weight)};
    if (Pass::kHasFirstMoment) {
      in.first_moment =
          Load(tensor_.first_moment, extent_, widened_.first_moment);
    }
    if (Pass::kHasSecondMoment) {
      in.second_moment =
          Load(tensor_.second_moment, extent_, widened_.second_moment);
    }
    return in;
  }

  template <typename Pass>
  void Compute(Floats in, Floats out) {
    const TensorDecision& decision = step_.decisions[owner_];
    const Column column = {const_cast<void*>(step_.inputs[owner_].gradient),
                           nullptr, tensor_.gradient_type};
    float* gradient =
        Pass::kReadsGradient ? Load(column, extent_, gradient_) : nullptr;
    Apply(Pass{}, decision.coefficients, in, gradient, extent_.size, out);
    if (Pass::kReadsGradient && decision.unscale != 1) {
      Combine(decision.unscale, gradient, 0, nullptr, extent_.size, gradient);
      Store(column, extent_, gradient);
    }
    if (mask() == nullptr) return;
    ZeroDropped(mask(), extent_.size, out.weight);
    if (!Pass::kWritesMoments) return;
    for (float* moment : {out.first_moment, out.second_moment}) {
      if (moment != nullptr) ZeroDropped(mask(), extent_.size, moment);
    }
  }

  template <typename Pass>
  void Write(const float* weight, const float* first,
             const float* second) const {
    if (Pass::kWritesWeight) StoreWeights(tensor_, extent_, weight);
    if (!Pass::kWritesMoments) return;
    Store(tensor_.first_moment, extent_, first);
    Store(tensor_.second_moment, extent_, second);
  }

  double SquaresOf(const float* values) const {
    return SumKept(values, mask(), extent_.size, 1).first;
  }

 private:
  const uint8_t* mask() const {
    return step_.decisions[owner_].masked ? tensor_.mask + extent_.start / 8
                                          : nullptr;
  }

  const Step& step_;
  uint32_t owner_;
  const TensorEntry& tensor_;
  Extent extent_;
  struct {
    float weight[kTileElements];
    float first_moment[kTileElements];
    float second_moment[kTileElements];
  } widened_;
  float gradient_[kTileElements];
};

}  // namespace

TileSums SumSpan(const GradientSpan& span, float factor) {
  const Column column = {const_cast<void*>(span.source), nullptr, span.type};
  TileSums sums = {};
  for (uint64_t start = 0; start < span.size; start += kTileElements) {
    const auto size = static_cast<uint32_t>(
        std::min<uint64_t>(kTileElements, span.size - start));
    float buffer[kTileElements];
    const TileSums tile = SumKept(
        Load(column, {start, size}, buffer),
        span.mask != nullptr ? span.mask + start / 8 : nullptr, size, factor);
    sums = {sums.first + tile.first, Larger(sums.second, tile.second)};
  }
  return sums;
}

TileSums MeasureLamb(const Step& step, uint32_t index) {
  using Pass = LambNorms;
  Tile tile(step, index);
  const Floats in = tile.Read<Pass>();
  float update[kTileElements];
  const Floats out = {update, in.first_moment, in.second_moment};
  tile.Compute<Pass>(in, out);
  tile.Write<Pass>(nullptr, out.first_moment, out.second_moment);
  return {tile.SquaresOf(in.weight), tile.SquaresOf(out.weight)};
}

void UpdateInPlace(const Step& step, uint32_t index) {
  WithUpdatePass(step.rule, [&]<typename Pass>(Pass) {
    Tile tile(step, index);
    const Floats values = tile.Read<Pass>();
    tile.Compute<Pass>(values, values);
    tile.Write<Pass>(values.weight, values.first_moment, values.second_moment);
  });
}

bool AxpbyTile(const AxpbyOperands& operands, float a, float b, uint64_t start,
               uint32_t size) {
  if (operands.x.data == nullptr) return true;
  const Extent extent = {start, size};
  float buffers[2][kTileElements];
  const float* x = Load(operands.x, extent, buffers[0]);
  const float* y = operands.y.data != nullptr
                       ? Load(operands.y, extent, buffers[1])
                       : nullptr;
  float* out = HomeOf(operands.out, extent, buffers[0]);
  const bool finite = Combine(a, x, b, y, size, out);
  Store(operands.out, extent, out);
  return finite;
}

}  // namespace gpumemd::kernels::cpu
