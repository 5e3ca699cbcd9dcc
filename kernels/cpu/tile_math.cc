#include "kernels/cpu/tile_math.h"

#include <algorithm>
#include <cstdint>
#include <variant>

#include "kernels/cpu/columns.h"

namespace gpumemd::kernels::cpu {
namespace {

struct Floats {
  float* weight;
  float* first_moment;
  float* second_moment;
  float* extra;
};

// `out` may be `in`.
template <typename Pass>
GPUMEMD_PORTABLE void ApplyEach(Coefficients coefficients, Floats in,
                                const float* gradient, uint32_t size,
                                Floats out) {
#pragma GCC ivdep
  for (uint32_t i = 0; i < size; ++i) {
    const Element next = Pass::template Apply<ExactMath>(
        coefficients,
        {Pass::kReadsWeight ? in.weight[i] : 0,
         Pass::kHasFirstMoment ? in.first_moment[i] : 0,
         Pass::kHasSecondMoment ? in.second_moment[i] : 0,
         Pass::kReadsExtra ? in.extra[i] : 0},
        Pass::kReadsGradient ? gradient[i] : 0);
    if constexpr (Pass::kReadsWeight) out.weight[i] = next.weight;
    if constexpr (Pass::kHasFirstMoment && Pass::kWritesMoments) {
      out.first_moment[i] = next.first_moment;
    }
    if constexpr (Pass::kHasSecondMoment && Pass::kWritesMoments) {
      out.second_moment[i] = next.second_moment;
    }
    if constexpr (Pass::kWritesExtra) out.extra[i] = next.extra;
  }
}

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

// Runs one pass over one tile. Float32 columns are changed where they lie, and
// the others in this function's own buffers.
template <typename Pass>
void UpdateTileWith(const Step& step, uint32_t index) {
  const uint32_t owner = step.tile_owners[index];
  const TensorEntry& tensor = step.tensors[owner];
  const TensorDecision& decision = step.decisions[owner];
  const uint64_t start = TileStart(tensor, index);
  const Extent extent = {start, TileSize(tensor, start)};
  const Column gradients = {const_cast<void*>(step.inputs[owner].gradient),
                            nullptr, tensor.gradient_type};
  const Column extra = ExtraColumn<Pass>(step, tensor);
  struct {
    float weight[kTileElements];
    float gradient[kTileElements];
    float first_moment[kTileElements];
    float second_moment[kTileElements];
    float extra[kTileElements];
  } room;

  Floats in = {};
  if (Pass::kReadsWeight) in.weight = LoadWeights(tensor, extent, room.weight);
  if (Pass::kHasFirstMoment) {
    in.first_moment = Load(tensor.first_moment, extent, room.first_moment);
  }
  if (Pass::kHasSecondMoment) {
    in.second_moment = Load(tensor.second_moment, extent, room.second_moment,
                            Sign::kNonNegative);
  }
  if (Pass::kReadsExtra) {
    in.extra = Load(extra, extent, room.extra, Sign::kNonNegative);
  } else if (Pass::kWritesExtra) {
    in.extra = HomeOf(extra, extent, room.extra);
  }
  float* gradient =
      Pass::kReadsGradient ? Load(gradients, extent, room.gradient) : nullptr;
  Floats out = in;
  // A pass that measures gives its update in place of the weights.
  if (Pass::kMeasures) out.weight = room.extra;
  Apply(Pass{}, decision.coefficients, in, gradient, extent.size, out);
  if (Pass::kReadsGradient && decision.unscale != 1) {
    Combine(decision.unscale, gradient, 0, nullptr, extent.size, gradient);
    Store(gradients, extent, gradient);
  }

  const uint8_t* mask = decision.masked ? tensor.mask + start / 8 : nullptr;
  const Dice dice = DiceOf(tensor, decision);
  const auto drop = [&](float* values) {
    if (mask != nullptr) ZeroDropped(mask, extent.size, values);
    return values;
  };
  if (Pass::kWritesWeight) StoreWeights(tensor, extent, drop(out.weight), dice);
  if (Pass::kWritesMoments && Pass::kHasFirstMoment) {
    Store(tensor.first_moment, extent, drop(out.first_moment), Sign::kAny,
          dice);
  }
  if (Pass::kWritesMoments && Pass::kHasSecondMoment) {
    Store(tensor.second_moment, extent, drop(out.second_moment),
          Sign::kNonNegative, dice);
  }
  if (Pass::kWritesExtra) {
    Store(extra, extent, drop(out.extra), Sign::kNonNegative, dice);
  }
  if (Pass::kMeasures) {
    step.tile_sums[index] = {SumKept(in.weight, mask, extent.size, 1).first,
                             SumKept(out.weight, mask, extent.size, 1).first};
  }
}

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

void UpdateTile(const AnyPass& pass, const Step& step, uint32_t index) {
  std::visit([&]<typename Pass>(Pass) { UpdateTileWith<Pass>(step, index); },
             pass);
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
