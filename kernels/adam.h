// The Adam and AdamW rule, in PyTorch's order of operations.

#ifndef GPUMEMD_KERNELS_ADAM_H_
#define GPUMEMD_KERNELS_ADAM_H_

#include <cmath>
#include <cstdint>

#include "kernels/float_type.h"

namespace gpumemd::kernels {

// One element's weight and moments.
struct Element {
  float weight;
  float first_moment;
  float second_moment;
};

struct Adam {
  struct Group {
    double learning_rate;
    double beta1;
    double beta2;
    double epsilon;
    double weight_decay;
    bool decoupled;
    bool bias_correction;
  };

  // What Apply needs, worked out once per tensor and step.
  struct Coefficients {
    float gradient_factor;
    float l2_decay;
    float weight_factor;
    float one_minus_beta1;
    float beta2;
    float one_minus_beta2;
    float inverse_root_bias2;
    float epsilon;
    float step_size;
  };

  // `step` counts from 1.
  static GPUMEMD_PORTABLE Coefficients Prepare(const Group& group, int64_t step,
                                               double gradient_factor) {
    const auto power = static_cast<double>(step);
    const bool correct = group.bias_correction;
    const double bias1 = correct ? 1 - pow(group.beta1, power) : 1;
    const double bias2 = correct ? 1 - pow(group.beta2, power) : 1;
    const double decay = group.weight_decay;
    return {
        .gradient_factor = static_cast<float>(gradient_factor),
        .l2_decay = static_cast<float>(group.decoupled ? 0 : decay),
        .weight_factor = static_cast<float>(
            group.decoupled ? 1 - group.learning_rate * decay : 1),
        .one_minus_beta1 = static_cast<float>(1 - group.beta1),
        .beta2 = static_cast<float>(group.beta2),
        .one_minus_beta2 = static_cast<float>(1 - group.beta2),
        .inverse_root_bias2 = static_cast<float>(1 / sqrt(bias2)),
        .epsilon = static_cast<float>(group.epsilon),
        .step_size = static_cast<float>(group.learning_rate / bias1),
    };
  }

  static GPUMEMD_PORTABLE Element Apply(const Coefficients& c, Element old,
                                        float gradient) {
    const float g = gradient * c.gradient_factor + c.l2_decay * old.weight;
    const float m =
        old.first_moment + c.one_minus_beta1 * (g - old.first_moment);
    const float v = c.beta2 * old.second_moment + c.one_minus_beta2 * g * g;
    const float denominator = sqrtf(v) * c.inverse_root_bias2 + c.epsilon;
    return {old.weight * c.weight_factor - c.step_size * (m / denominator), m,
            v};
  }
};

}  // namespace gpumemd::kernels

#endif  // GPUMEMD_KERNELS_ADAM_H_
