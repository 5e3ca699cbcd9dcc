// LAMB. It needs each tensor's norms before it can move a weight, so it takes
// two passes over the state.

#ifndef GPUMEMD_KERNELS_RULES_LAMB_H_
#define GPUMEMD_KERNELS_RULES_LAMB_H_

#include <cmath>
#include <cstdint>

#include "kernels/rules/rule.h"

namespace gpumemd::kernels {

// The formulas of the two passes below.
struct Lamb : PassTraits {
  // The first pass would measure an update that the second does not make.
  static constexpr bool kTakesCompactState = false;

  static GPUMEMD_PORTABLE Coefficients Prepare(const Group& group,
                                               const TensorStep& now) {
    Coefficients c = CommonCoefficients(group, now.gradient_factor);
    c.update_decay =
        static_cast<float>(group.decoupled ? group.weight_decay : 0);
    c.moment_share =
        static_cast<float>(1 / Bias(group, group.beta1, now.count));
    c.inverse_root_bias2 =
        static_cast<float>(1 / sqrt(Bias(group, group.beta2, now.count)));
    return c;
  }

  // The step size, once the squared norms are known.
  static GPUMEMD_PORTABLE float Adapt(const Group& group, double weight,
                                      double update) {
    const bool adapts = (group.always_adapt || group.weight_decay != 0) &&
                        weight != 0 && update != 0;
    return static_cast<float>(LearningRate(group) *
                              (adapts ? sqrt(weight / update) : 1));
  }

  static GPUMEMD_PORTABLE Element MoveMoments(const Coefficients& c,
                                              Element old, float gradient) {
    const float g = EffectiveGradient(c, old.weight, gradient);
    return {old.weight,
            MultiplyAdd(c.gradient_share, g, c.beta1 * old.first_moment),
            MultiplyAdd(c.one_minus_beta2 * g, g, c.beta2 * old.second_moment)};
  }

  static GPUMEMD_PORTABLE float Update(const Coefficients& c, Element now) {
    const float denominator =
        MultiplyAdd(sqrtf(now.second_moment), c.inverse_root_bias2, c.epsilon);
    return MultiplyAdd(c.update_decay, now.weight,
                       now.first_moment * c.moment_share / denominator);
  }

  static GPUMEMD_PORTABLE Element MoveWeight(const Coefficients& c,
                                             Element now) {
    now.weight = MultiplyAdd(-c.step_size, Update(c, now), now.weight);
    return now;
  }
};

// The first pass, which moves the moments and measures the update.
struct LambNorms : Lamb {
  static constexpr bool kWritesWeight = false;
  static constexpr bool kMeasures = true;

  template <typename Math>
  static GPUMEMD_PORTABLE Element Apply(const Coefficients& c, Element old,
                                        float gradient) {
    Element now = Lamb::MoveMoments(c, old, gradient);
    now.weight = Lamb::Update(c, now);
    return now;
  }
};

// The second pass, which moves the weights.
struct LambWeights : Lamb {
  static constexpr bool kReadsGradient = false;
  static constexpr bool kWritesMoments = false;

  template <typename Math>
  static GPUMEMD_PORTABLE Element Apply(const Coefficients& c, Element now,
                                        float /*gradient*/) {
    return Lamb::MoveWeight(c, now);
  }
};

}  // namespace gpumemd::kernels

#endif  // GPUMEMD_KERNELS_RULES_LAMB_H_
