// Conversions that several parts' functions share.

#ifndef GPUMEMD_CLIENT_CAPI_OPTIMIZER_H_
#define GPUMEMD_CLIENT_CAPI_OPTIMIZER_H_

#include <cstdint>
#include <optional>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "gpumemd/c/optimizers.h"
#include "gpumemd/fused_optimizer.h"
#include "gpumemd/loss_scale.h"
#include "gpumemd/tensor.h"

namespace gpumemd::capi {

inline std::optional<DType> OptionalDType(int32_t dtype) {
  return dtype != 0 ? std::optional(static_cast<DType>(dtype)) : std::nullopt;
}

// Returns use(`input`, converted).
absl::Status WithStepInput(
    const gpumemd_step_input& input, size_t parameter_count,
    absl::FunctionRef<absl::Status(const StepInput&)> use);

inline LossScaleOptions ToLossScaleOptions(
    const gpumemd_loss_scale_options& options) {
  return {options.growth_factor, options.backoff_factor,
          options.growth_interval, options.hysteresis, options.min_scale};
}

}  // namespace gpumemd::capi

#endif  // GPUMEMD_CLIENT_CAPI_OPTIMIZER_H_
