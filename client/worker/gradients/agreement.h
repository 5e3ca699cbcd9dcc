#ifndef GPUMEMD_CLIENT_WORKER_GRADIENTS_AGREEMENT_H_
#define GPUMEMD_CLIENT_WORKER_GRADIENTS_AGREEMENT_H_

#include <span>

#include "absl/status/status.h"
#include "gpumemd/communicator.h"
#include "gpumemd/gradient_averager.h"

namespace gpumemd {

// Collective. Fails on all ranks, naming the first difference, unless they have
// the same gradients and options, and `own` is OK on each.
absl::Status AgreeOnGradients(const Communicator& communicator,
                              std::span<const GradientSpec> specs,
                              const AveragerOptions& options,
                              const absl::Status& own);

}  // namespace gpumemd

#endif  // GPUMEMD_CLIENT_WORKER_GRADIENTS_AGREEMENT_H_
