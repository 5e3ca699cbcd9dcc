// Adagrad, whose sum of squares is the second moment.

#ifndef GPUMEMD_KERNELS_RULES_ADAGRAD_H_
#define GPUMEMD_KERNELS_RULES_ADAGRAD_H_

#include <cmath>
#include <cstdint>

#include "kernels/rules/rule.h"

namespace gpumemd::kernels {

struct Adagrad : PassTraits {
  static constexpr bool kHasFirstMoment = false;

  static GPUMEMD_PORTABLE Element Apply(const Coefficients& c, Element old,
                                        float gradient) {
    const float g = EffectiveGradient(c, old.weight, gradient);
    const float sum = MultiplyAdd(g, g, old.second_moment);
    const float update = g / (sqrtf(sum) + c.epsilon);
    return {MultiplyAdd(-c.step_size, update, old.weight * c.weight_factor), 0,
            sum};
  }
};

}  // namespace gpumemd::kernels

#endif  // GPUMEMD_KERNELS_RULES_ADAGRAD_H_
