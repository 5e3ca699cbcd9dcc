#ifndef GPUMEMD_CLIENT_WORKER_SPARSITY_LINEAR_H_
#define GPUMEMD_CLIENT_WORKER_SPARSITY_LINEAR_H_

#include <memory>

#include "gpumemd/sparsity.h"

namespace gpumemd::sparsity::internal {

// `options` have been checked.
absl::StatusOr<std::unique_ptr<Linear>> MakeCudaLinear(
    int ordinal, const Linear::Options& options, Stream stream);

}  // namespace gpumemd::sparsity::internal

#endif  // GPUMEMD_CLIENT_WORKER_SPARSITY_LINEAR_H_
