// From the public structs to the kernels' own, with their checks.

#ifndef GPUMEMD_CLIENT_WORKER_OPTIMIZER_DESCRIBE_H_
#define GPUMEMD_CLIENT_WORKER_OPTIMIZER_DESCRIBE_H_

#include "absl/status/statusor.h"
#include "gpumemd/fused_optimizer.h"
#include "gpumemd/loss_scale.h"
#include "kernels/loss_scale.h"
#include "kernels/step.h"

namespace gpumemd {

absl::Status CheckRule(Rule rule);
// SGD's first moment is optional.
bool HasFirstMoment(Rule rule);
bool HasSecondMoment(Rule rule);

// `value` must be at least 0 and below `limit`.
absl::Status CheckRange(const char* name, double value, double limit);

bool HasCompactColumn(const kernels::TensorEntry& entry);

// In these two, an error's message completes "parameter N ...".
absl::StatusOr<kernels::Column> DescribeMoment(const char* name,
                                               const StateArray& array,
                                               bool required, bool is_signed);
absl::StatusOr<kernels::TensorEntry> Describe(Rule rule,
                                              const Parameter& parameter);
absl::StatusOr<kernels::Group> Describe(Rule rule, const GroupOptions& options);
absl::StatusOr<kernels::LossScaleOptions> Describe(
    const LossScaleOptions& options);
// Fails for null.
absl::StatusOr<kernels::LossScale*> Describe(LossScale* state);

}  // namespace gpumemd

#endif  // GPUMEMD_CLIENT_WORKER_OPTIMIZER_DESCRIBE_H_
