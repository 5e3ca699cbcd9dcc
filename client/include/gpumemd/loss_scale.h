#ifndef GPUMEMD_LOSS_SCALE_H_
#define GPUMEMD_LOSS_SCALE_H_

#include <cstdint>

#include "absl/status/status.h"
#include "gpumemd/device.h"

namespace gpumemd {

// A dynamic loss scale, in device memory. Give each step `&scale` as its
// loss_scale, `&overflow` as its overflow, and a max_grad_norm above 0.
struct LossScale {
  float scale = 65536;
  float overflow = 0;
  int32_t good_steps = 0;  // Since the last overflow or growth.
  int32_t overflows = 0;   // In a row.
};

struct LossScaleOptions {
  double growth_factor = 2;
  double backoff_factor = 0.5;
  int32_t growth_interval = 2000;
  // The scale backs off once this many iterations in a row have overflowed.
  int32_t hysteresis = 1;
  double min_scale = 0;
};

// Ends an iteration: grows the scale or backs it off, and clears `overflow`.
// It does not wait for the GPU, and a CUDA graph may capture it.
absl::Status UpdateLossScale(Device device, LossScale* state,
                             const LossScaleOptions& options,
                             Stream stream = nullptr);

}  // namespace gpumemd

#endif  // GPUMEMD_LOSS_SCALE_H_
