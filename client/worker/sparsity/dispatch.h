#ifndef GPUMEMD_CLIENT_WORKER_SPARSITY_DISPATCH_H_
#define GPUMEMD_CLIENT_WORKER_SPARSITY_DISPATCH_H_

#include "absl/status/status.h"
#include "client/worker/backend/backend.h"
#include "gpumemd/device.h"
#include "kernels/sparsity/sparsity_kernels.h"

// The library exports what is directly in gpumemd::sparsity, and not this.
namespace gpumemd::sparsity::internal {

// Calls `body` with the kernels of `device`.
template <typename Body>
absl::Status WithKernels(Device device, [[maybe_unused]] Stream stream,
                         const Body& body) {
  if (device.is_host()) return body(kernels::sparsity::CpuKernels{});
#if GPUMEMD_HAS_CUDA
  return body(kernels::sparsity::CudaKernels{device.ordinal(), stream});
#else
  return BuiltWithoutCuda(device);
#endif
}

}  // namespace gpumemd::sparsity::internal

#endif  // GPUMEMD_CLIENT_WORKER_SPARSITY_DISPATCH_H_
