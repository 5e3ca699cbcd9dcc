// SGD and NovoGrad, which differ only in their coefficients.

#ifndef GPUMEMD_KERNELS_RULES_MOMENTUM_H_
#define GPUMEMD_KERNELS_RULES_MOMENTUM_H_

#include <cmath>
#include <cstdint>

#include "kernels/rules/rule.h"

namespace gpumemd::kernels {

struct Momentum : PassTraits {
  static constexpr bool kHasSecondMoment = false;

  template <typename Math>
  static GPUMEMD_PORTABLE Element Apply(const Coefficients& c, Element old,
                                        float gradient) {
    const float g = EffectiveGradient(c, old.weight, gradient);
    const float m =
        MultiplyAdd(c.gradient_share, g, c.beta1 * old.first_moment);
    const float update = MultiplyAdd(c.moment_share, m, c.direct_share * g);
    return {MultiplyAdd(-c.step_size, update, old.weight * c.weight_factor), m,
            0};
  }
};

struct Sgd : Momentum {
  static GPUMEMD_PORTABLE Coefficients Prepare(const Group& group,
                                               const TensorStep& now) {
    Coefficients c = CommonCoefficients(group, now.gradient_factor);
    if (group.beta1 == 0) {  // Any momentum is left as it is.
      c.beta1 = c.direct_share = 1;
      c.gradient_share = 0;
      return c;
    }
    // The first gradient becomes the momentum, undamped.
    const bool carries = now.count > 1;
    c.beta1 = carries ? c.beta1 : 0;
    c.gradient_share = static_cast<float>(carries ? 1 - group.dampening : 1);
    c.moment_share = static_cast<float>(group.nesterov ? group.beta1 : 1);
    c.direct_share = group.nesterov ? 1 : 0;
    return c;
  }
};

struct NovoGrad : Momentum {
  // NovoGrad's running norm, given that of this step's gradient.
  static GPUMEMD_PORTABLE float BlendNorm(const Group& group, int64_t step,
                                          double old, double norm) {
    if (step == 1 && !group.norm_starts_at_zero) old = norm;
    const double keep = group.beta2;
    return static_cast<float>(
        group.max_norm ? keep * old + (1 - keep) * norm
                       : sqrt(keep * old * old + (1 - keep) * norm * norm));
  }

  static GPUMEMD_PORTABLE Coefficients Prepare(const Group& group,
                                               const TensorStep& now) {
    const double denominator =
        now.running_norm / sqrt(Bias(group, group.beta2, now.count)) +
        group.epsilon;
    // With an L2 term the gradient is normalised, and otherwise the momentum.
    const bool inside = !group.decoupled;
    Coefficients c =
        CommonCoefficients(group, inside ? now.gradient_factor / denominator
                                         : now.gradient_factor);
    c.moment_share = static_cast<float>(1 / (inside ? 1 : denominator) /
                                        Bias(group, group.beta1, now.count));
    return c;
  }
};

}  // namespace gpumemd::kernels

#endif  // GPUMEMD_KERNELS_RULES_MOMENTUM_H_
