// A rank's shard as the optimizer of a Run.

#ifndef GPUMEMD_CLIENT_WORKER_ZERO_DURABLE_H_
#define GPUMEMD_CLIENT_WORKER_ZERO_DURABLE_H_

#include "absl/status/status.h"
#include "client/worker/zero/rank.h"

namespace gpumemd::zero {

// Whether options.durable is what DistributedFusedAdam::Describe asks for.
absl::Status CheckDurable(const Rank& rank);

}  // namespace gpumemd::zero

#endif  // GPUMEMD_CLIENT_WORKER_ZERO_DURABLE_H_
