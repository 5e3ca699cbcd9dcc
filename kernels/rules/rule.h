// What the update rules share. A rule is written once, for CPU and GPU: its
// Prepare runs once per tensor and step, and its Apply once per element.

#ifndef GPUMEMD_KERNELS_RULES_RULE_H_
#define GPUMEMD_KERNELS_RULES_RULE_H_

#include <cmath>
#include <cstdint>

#include "kernels/float_type.h"

namespace gpumemd::kernels {

enum class Rule : uint8_t { kAdam, kSgd, kLamb, kNovoGrad, kAdagrad, kMuon };

// See MuonScaling.
enum class MuonScaling : uint8_t { kOriginal, kMatchRmsAdamW, kSpectral };

// See GroupOptions.
struct Group {
  double learning_rate;
  double beta1;
  double beta2;
  double epsilon;
  double weight_decay;
  double dampening;
  double learning_rate_decay;
  const float* device_learning_rate;
  bool decoupled;
  bool bias_correction;
  bool gradient_averaging;
  bool nesterov;
  bool always_adapt;
  bool max_norm;
  bool norm_starts_at_zero;
  bool unscale_gradients;
  bool maximize;
  MuonScaling muon_scaling;
};

// Of a matrix that Muon orthogonalises; 0 for any other tensor.
struct MatrixShape {
  uint32_t rows;
  uint32_t columns;
};

// What Prepare knows of one tensor in one step.
struct TensorStep {
  int64_t count;  // From 1.
  double gradient_factor;
  MatrixShape matrix;
  double running_norm;  // NovoGrad's.
};

struct Element {
  float weight;
  float first_moment;
  float second_moment;
  float extra;  // See PassTraits.
};

// What Apply needs. A rule leaves at 0 those that it does not use.
struct Coefficients {
  float gradient_factor;
  float l2_decay;       // Times the weight, added to the gradient.
  float weight_factor;  // Multiplies the weight.
  float update_decay;   // Times the weight, added to the update.
  float step_size;
  float beta1;
  float gradient_share;  // Of the first moment.
  float beta2;
  float one_minus_beta2;
  float inverse_root_bias2;
  float epsilon;
  float moment_share;  // Of the update.
  float direct_share;  // The gradient's share of the update.
};

// What a pass over the state touches. Rules override what differs.
struct PassTraits {
  static constexpr bool kReadsGradient = true;
  static constexpr bool kReadsWeight = true;
  static constexpr bool kHasFirstMoment = true;
  static constexpr bool kHasSecondMoment = true;
  static constexpr bool kWritesWeight = true;
  static constexpr bool kWritesMoments = true;
  // Apply returns the update in place of the new weight, and the pass sums the
  // squares of both.
  static constexpr bool kMeasures = false;
  static constexpr bool kTakesCompactState = true;
  // The extra column is the largest second moment, or else Muon's workspace.
  static constexpr bool kReadsExtra = false;
  static constexpr bool kWritesExtra = false;
  static constexpr bool kUsesWorkspace = false;
};

// How Apply takes roots and divides: correctly rounded, as PyTorch does.
struct ExactMath {
  static GPUMEMD_PORTABLE float Root(float value) { return sqrtf(value); }
  static GPUMEMD_PORTABLE float Divide(float a, float b) { return a / b; }
};

// a * b + c. Rules are compiled without contraction and fuse only here, so that
// every kernel that holds a rule gives the same bits.
GPUMEMD_PORTABLE float MultiplyAdd(float a, float b, float c) {
#ifdef __CUDA_ARCH__
  return fmaf(a, b, c);
#else
  return a * b + c;
#endif
}

GPUMEMD_PORTABLE double LearningRate(const Group& group) {
  return group.device_learning_rate != nullptr ? *group.device_learning_rate
                                               : group.learning_rate;
}

// `step` counts from 1.
GPUMEMD_PORTABLE double Bias(const Group& group, double beta, int64_t step) {
  return group.bias_correction ? 1 - pow(beta, static_cast<double>(step)) : 1;
}

// The coefficients that mean the same in every rule.
GPUMEMD_PORTABLE Coefficients CommonCoefficients(const Group& group,
                                                 double gradient_factor) {
  const double rate = LearningRate(group);
  const double decay = group.weight_decay;
  return {
      .gradient_factor = static_cast<float>(group.maximize ? -gradient_factor
                                                           : gradient_factor),
      .l2_decay = static_cast<float>(group.decoupled ? 0 : decay),
      .weight_factor =
          static_cast<float>(group.decoupled ? 1 - rate * decay : 1),
      .step_size = static_cast<float>(rate),
      .beta1 = static_cast<float>(group.beta1),
      .gradient_share =
          static_cast<float>(group.gradient_averaging ? 1 - group.beta1 : 1),
      .beta2 = static_cast<float>(group.beta2),
      .one_minus_beta2 = static_cast<float>(1 - group.beta2),
      .epsilon = static_cast<float>(group.epsilon),
  };
}

// Unscaled, clipped, and with its L2 term.
GPUMEMD_PORTABLE float EffectiveGradient(const Coefficients& c, float weight,
                                         float gradient) {
  return MultiplyAdd(c.l2_decay, weight, gradient * c.gradient_factor);
}

}  // namespace gpumemd::kernels

#endif  // GPUMEMD_KERNELS_RULES_RULE_H_
