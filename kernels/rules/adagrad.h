// Adagrad, whose sum of squares is the second moment.

#ifndef GPUMEMD_KERNELS_RULES_ADAGRAD_H_
#define GPUMEMD_KERNELS_RULES_ADAGRAD_H_

#include <cmath>
#include <cstdint>

#include "kernels/rules/rule.h"

namespace gpumemd::kernels {

struct Adagrad : PassTraits {
  static constexpr bool kHasFirstMoment = false;
  // Rounding errors would pile up in a sum that never decays.
  static constexpr bool kTakesCompactState = false;

  static GPUMEMD_PORTABLE Coefficients Prepare(const Group& group,
                                               const TensorStep& now) {
    Group decayed = group;
    decayed.device_learning_rate = nullptr;
    decayed.learning_rate =
        LearningRate(group) /
        (1 + static_cast<double>(now.count - 1) * group.learning_rate_decay);
    return CommonCoefficients(decayed, now.gradient_factor);
  }

  template <typename Math>
  static GPUMEMD_PORTABLE Element Apply(const Coefficients& c, Element old,
                                        float gradient) {
    const float g = EffectiveGradient(c, old.weight, gradient);
    const float sum = MultiplyAdd(g, g, old.second_moment);
    const float update = Math::Divide(g, Math::Root(sum) + c.epsilon);
    return {MultiplyAdd(-c.step_size, update, old.weight * c.weight_factor), 0,
            sum};
  }
};

}  // namespace gpumemd::kernels

#endif  // GPUMEMD_KERNELS_RULES_ADAGRAD_H_
