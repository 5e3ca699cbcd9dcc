#ifndef GPUMEMD_CLIENT_WORKER_COLLECTIVES_NCCL_COLLECTIVES_H_
#define GPUMEMD_CLIENT_WORKER_COLLECTIVES_NCCL_COLLECTIVES_H_

#include <memory>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/worker/collectives/collectives.h"

namespace gpumemd {

// An NCCL communicator of the ranks of `host`, which must outlive it.
// Collective. If one rank has no GPU, or another NCCL than the rest, all fail
// and say which.
absl::StatusOr<std::unique_ptr<Collectives>> ConnectNccl(
    int ordinal, Collectives& host, absl::Duration timeout);

}  // namespace gpumemd

#endif  // GPUMEMD_CLIENT_WORKER_COLLECTIVES_NCCL_COLLECTIVES_H_
