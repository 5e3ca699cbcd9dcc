// Muon, in two passes. Between them the worker orthogonalises the matrices in
// the workspace.

#ifndef GPUMEMD_KERNELS_RULES_MUON_H_
#define GPUMEMD_KERNELS_RULES_MUON_H_

#include <cmath>

#include "kernels/rules/adam.h"
#include "kernels/rules/rule.h"

namespace gpumemd::kernels {

// A tensor that is no matrix gets Adam.
struct Muon : Adam {
  static GPUMEMD_PORTABLE Coefficients Prepare(const Group& group,
                                               const TensorStep& now) {
    if (now.matrix.rows == 0) return Adam::Prepare(group, now);
    Coefficients c = CommonCoefficients(group, now.gradient_factor);
    c.gradient_share = static_cast<float>(1 - group.beta1);
    c.moment_share = group.nesterov ? c.beta1 : 1;
    c.direct_share = group.nesterov ? c.gradient_share : 0;
    c.step_size = static_cast<float>(LearningRate(group) *
                                     Scaling(group.muon_scaling, now.matrix));
    return c;
  }

  static GPUMEMD_PORTABLE double Scaling(MuonScaling kind, MatrixShape shape) {
    const double rows = shape.rows;
    const double columns = shape.columns;
    if (kind == MuonScaling::kMatchRmsAdamW) {
      return 0.2 * sqrt(fmax(rows, columns));
    }
    return sqrt(kind == MuonScaling::kOriginal ? fmax(1.0, rows / columns)
                                               : rows / columns);
  }
};

// Moves the momentum, and writes the direction to the workspace.
struct MuonMomentum : PassTraits {
  static constexpr bool kReadsWeight = false;
  static constexpr bool kWritesWeight = false;
  static constexpr bool kHasSecondMoment = false;
  static constexpr bool kWritesExtra = true;
  static constexpr bool kUsesWorkspace = true;

  template <typename Math>
  static GPUMEMD_PORTABLE Element Apply(const Coefficients& c, Element old,
                                        float gradient) {
    const float g = gradient * c.gradient_factor;
    const float m =
        MultiplyAdd(c.gradient_share, g - old.first_moment, old.first_moment);
    return {0, m, 0, MultiplyAdd(c.moment_share, m, c.direct_share * g)};
  }
};

// Decays the weights, and moves them along the orthogonalised direction.
struct MuonWeights : PassTraits {
  static constexpr bool kReadsGradient = false;
  static constexpr bool kHasFirstMoment = false;
  static constexpr bool kHasSecondMoment = false;
  static constexpr bool kReadsExtra = true;
  static constexpr bool kUsesWorkspace = true;

  template <typename Math>
  static GPUMEMD_PORTABLE Element Apply(const Coefficients& c, Element old,
                                        float /*gradient*/) {
    return {MultiplyAdd(-c.step_size, old.extra, old.weight * c.weight_factor)};
  }
};

}  // namespace gpumemd::kernels

#endif  // GPUMEMD_KERNELS_RULES_MUON_H_
