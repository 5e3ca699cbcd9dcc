// Batch normalisation's arithmetic, for CPU and GPU.

#ifndef GPUMEMD_KERNELS_BATCH_NORM_FORMULAS_H_
#define GPUMEMD_KERNELS_BATCH_NORM_FORMULAS_H_

#include <cmath>
#include <cstdint>

#include "kernels/batch_norm/batch_norm.h"
#include "kernels/float_type.h"

namespace gpumemd::kernels::batch_norm {

GPUMEMD_PORTABLE int64_t CeilDivide(int64_t a, int64_t b) {
  return (a + b - 1) / b;
}

// One step of Welford's recurrence. `share` is 1 / the count, `x` included.
GPUMEMD_PORTABLE void Observe(float x, float share, float& mean,
                              float& squared_deviations) {
  const float delta = x - mean;
  mean += delta * share;
  squared_deviations += delta * (x - mean);
}

GPUMEMD_PORTABLE float Normalized(float x, const Coefficients& k) {
  return (x - k.mean) * k.scale + k.shift;
}

// A NaN passes through both, as in PyTorch.
GPUMEMD_PORTABLE float Relu(float y) { return y < 0 ? 0 : y; }
GPUMEMD_PORTABLE float ThroughRelu(float g, float y) { return y <= 0 ? 0 : g; }

GPUMEMD_PORTABLE float InputGradient(float g, float x, const Coefficients& k) {
  return (g - k.shift - (x - k.mean) * k.slope) * k.scale;
}

// Adds up parts of a channel as sums about a point near their mean, which
// loses no digits and can be done in any grouping.
struct MomentsAbout {
  double origin;
  double count = 0;
  double deviations = 0;
  double squares = 0;

  GPUMEMD_PORTABLE void Add(const Moments& part) {
    const double delta = part.mean - origin;
    count += part.count;
    deviations += part.count * delta;
    squares += part.squared_deviations + part.count * delta * delta;
  }
  GPUMEMD_PORTABLE Moments Total() const {
    if (count == 0) return {};
    const double shift = deviations / count;
    const double centred = squares - deviations * shift;
    return {count, origin + shift, centred < 0 ? 0 : centred};
  }
};

GPUMEMD_PORTABLE float ReadOr(const void* values, FloatType type, int64_t i,
                              float absent) {
  if (values == nullptr) return absent;
  if (type == FloatType::kFloat32) return static_cast<const float*>(values)[i];
  const uint16_t bits = static_cast<const uint16_t*>(values)[i];
  return type == FloatType::kBFloat16 ? BFloat16::Widen(bits)
                                      : Float16::Widen(bits);
}

GPUMEMD_PORTABLE void WriteIfWanted(void* values, FloatType type, int64_t i,
                                    double value) {
  if (values == nullptr) return;
  const auto single = static_cast<float>(value);
  if (type == FloatType::kFloat32) {
    static_cast<float*>(values)[i] = single;
  } else {
    static_cast<uint16_t*>(values)[i] = type == FloatType::kBFloat16
                                            ? BFloat16::Narrow(single)
                                            : Float16::Narrow(single);
  }
}

// What a layer holds for one channel. A GPU reads it ahead of need, all at
// once.
struct Channel {
  float weight;
  float bias;
  float running_mean;
  float running_variance;
  int64_t batches;
};

GPUMEMD_PORTABLE Channel ReadChannel(const Forward& pass, int64_t channel) {
  return {ReadOr(pass.weight, pass.parameter_type, channel, 1),
          ReadOr(pass.bias, pass.parameter_type, channel, 0),
          ReadOr(pass.running_mean, pass.running_type, channel, 0),
          ReadOr(pass.running_variance, pass.running_type, channel, 1),
          pass.batches != nullptr ? *pass.batches : 1};
}

GPUMEMD_PORTABLE void UseStatistics(const Forward& pass, int64_t channel,
                                    const Channel& held, double mean,
                                    double variance, double inverse_count) {
  const Saved saved = {static_cast<float>(mean),
                       static_cast<float>(1 / sqrt(variance + pass.epsilon)),
                       static_cast<float>(inverse_count)};
  pass.saved[channel] = saved;
  pass.coefficients[channel] = {
      saved.mean, saved.inverse_deviation * held.weight, held.bias, 0};
}

GPUMEMD_PORTABLE void UseBatch(const Forward& pass, int64_t channel,
                               const Channel& held, const Moments& batch) {
  const double inverse_count = batch.count > 0 ? 1 / batch.count : 0;
  UseStatistics(pass, channel, held, batch.mean,
                batch.squared_deviations * inverse_count, inverse_count);
  const double share = pass.momentum >= 0
                           ? pass.momentum
                           : 1 / static_cast<double>(held.batches);
  if (batch.count > 0) {
    WriteIfWanted(pass.running_mean, pass.running_type, channel,
                  (1 - share) * held.running_mean + share * batch.mean);
  }
  if (batch.count > 1) {
    const double unbiased = batch.squared_deviations / (batch.count - 1);
    WriteIfWanted(pass.running_variance, pass.running_type, channel,
                  (1 - share) * held.running_variance + share * unbiased);
  }
}

// Ends Measure for a channel. A lone rank goes on to its coefficients.
GPUMEMD_PORTABLE void EndMeasure(const Forward& pass, int64_t channel,
                                 const Channel& held, const Moments& own) {
  if (pass.ranks > 1) {
    pass.own[channel] = own;
  } else {
    UseBatch(pass, channel, held, own);
  }
}

GPUMEMD_PORTABLE bool NeedsCoefficients(const Forward& pass) {
  return !pass.training || pass.ranks > 1;
}

GPUMEMD_PORTABLE void MakeCoefficients(const Forward& pass, int64_t channel) {
  const Channel held = ReadChannel(pass, channel);
  if (!pass.training) {
    UseStatistics(pass, channel, held, held.running_mean, held.running_variance,
                  0);
    return;
  }
  MomentsAbout all = {0};
  for (int rank = 0; rank < pass.ranks; ++rank) {
    const Moments part = pass.gathered[rank * pass.shape.channels + channel];
    if (all.count == 0) all.origin = part.mean;
    all.Add(part);
  }
  UseBatch(pass, channel, held, all.Total());
}

GPUMEMD_PORTABLE void UseSums(const Backward& pass, int64_t channel,
                              const GradientSums& sums) {
  const Saved saved = pass.saved[channel];
  const double inverse = saved.inverse_deviation;
  Coefficients k = {saved.mean,
                    saved.inverse_deviation *
                        ReadOr(pass.weight, pass.parameter_type, channel, 1),
                    0, 0};
  if (saved.inverse_count != 0) {
    k.shift = static_cast<float>(sums.plain * saved.inverse_count);
    k.slope = static_cast<float>(sums.centred * saved.inverse_count * inverse *
                                 inverse);
  }
  pass.coefficients[channel] = k;
}

// Ends Sum for a channel. The parameters' gradients are this rank's alone.
GPUMEMD_PORTABLE void EndSum(const Backward& pass, int64_t channel,
                             const GradientSums& own) {
  WriteIfWanted(pass.bias_gradient, pass.parameter_type, channel, own.plain);
  WriteIfWanted(pass.weight_gradient, pass.parameter_type, channel,
                own.centred * pass.saved[channel].inverse_deviation);
  if (pass.sums != nullptr) {
    pass.sums[channel] = own;
  } else {
    UseSums(pass, channel, own);
  }
}

GPUMEMD_PORTABLE bool NeedsCoefficients(const Backward& pass) {
  return pass.sums != nullptr;
}

GPUMEMD_PORTABLE void MakeCoefficients(const Backward& pass, int64_t channel) {
  UseSums(pass, channel, pass.sums[channel]);
}

}  // namespace gpumemd::kernels::batch_norm

#endif  // GPUMEMD_KERNELS_BATCH_NORM_FORMULAS_H_
