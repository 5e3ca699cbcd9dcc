// The dynamic loss scale's rule, for CPU and GPU.

#ifndef GPUMEMD_KERNELS_LOSS_SCALE_H_
#define GPUMEMD_KERNELS_LOSS_SCALE_H_

#include <cmath>
#include <cstdint>

#include "kernels/float_type.h"

namespace gpumemd::kernels {

// See gpumemd::LossScale, which has the same layout.
struct LossScale {
  float scale;
  float overflow;
  int32_t good_steps;
  int32_t overflows;
};

struct LossScaleOptions {
  double growth_factor;
  double backoff_factor;
  int32_t growth_interval;
  int32_t hysteresis;
  double min_scale;
};

GPUMEMD_PORTABLE LossScale NextLossScale(LossScale old,
                                         const LossScaleOptions& options) {
  if (old.overflow != 0) {
    if (old.overflows + 1 < options.hysteresis) {
      return {old.scale, 0, 0, old.overflows + 1};
    }
    const auto smaller = static_cast<float>(
        fmax(old.scale * options.backoff_factor, options.min_scale));
    // At 0 the scale could never grow again.
    return {smaller > 0 ? smaller : old.scale, 0, 0, old.overflows};
  }
  if (old.good_steps + 1 < options.growth_interval) {
    return {old.scale, 0, old.good_steps + 1, 0};
  }
  const auto larger = static_cast<float>(old.scale * options.growth_factor);
  return {larger < INFINITY ? larger : old.scale, 0, 0, 0};
}

}  // namespace gpumemd::kernels

#endif  // GPUMEMD_KERNELS_LOSS_SCALE_H_
