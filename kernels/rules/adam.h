// Adam and AdamW, in PyTorch's order of operations.

#ifndef GPUMEMD_KERNELS_RULES_ADAM_H_
#define GPUMEMD_KERNELS_RULES_ADAM_H_

#include <cmath>
#include <cstdint>

#include "kernels/rules/rule.h"

namespace gpumemd::kernels {

struct Adam : PassTraits {
  static GPUMEMD_PORTABLE Coefficients Prepare(const Group& group,
                                               const TensorStep& now) {
    Coefficients c = CommonCoefficients(group, now.gradient_factor);
    c.gradient_share = static_cast<float>(1 - group.beta1);
    c.inverse_root_bias2 =
        static_cast<float>(1 / sqrt(Bias(group, group.beta2, now.count)));
    c.step_size = static_cast<float>(LearningRate(group) /
                                     Bias(group, group.beta1, now.count));
    return c;
  }

  template <typename Math, bool kKeepsLargest = false>
  static GPUMEMD_PORTABLE Element Apply(const Coefficients& c, Element old,
                                        float gradient) {
    const float g = EffectiveGradient(c, old.weight, gradient);
    const float m =
        MultiplyAdd(c.gradient_share, g - old.first_moment, old.first_moment);
    const float v =
        MultiplyAdd(c.one_minus_beta2 * g, g, c.beta2 * old.second_moment);
    const float largest = kKeepsLargest && old.extra > v ? old.extra : v;
    const float update = Math::Divide(
        m, MultiplyAdd(Math::Root(largest), c.inverse_root_bias2, c.epsilon));
    return {MultiplyAdd(-c.step_size, update, old.weight * c.weight_factor), m,
            v, largest};
  }
};

// Divides by the largest second moment so far. For a tensor that keeps none,
// this is Adam.
struct AmsGrad : PassTraits {
  static constexpr bool kReadsExtra = true;
  static constexpr bool kWritesExtra = true;

  template <typename Math>
  static GPUMEMD_PORTABLE Element Apply(const Coefficients& c, Element old,
                                        float gradient) {
    return Adam::Apply<Math, true>(c, old, gradient);
  }
};

}  // namespace gpumemd::kernels

#endif  // GPUMEMD_KERNELS_RULES_ADAM_H_
