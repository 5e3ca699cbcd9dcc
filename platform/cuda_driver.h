#ifndef GPUMEMD_PLATFORM_CUDA_DRIVER_H_
#define GPUMEMD_PLATFORM_CUDA_DRIVER_H_

#include <cuda.h>

#include <string_view>

#include "absl/status/statusor.h"

// cuda.h turns some of these names into versioned ones, such as
// cuMemsetD8_v2, in members and symbols alike.
#define GPUMEMD_CUDA_FUNCTIONS(X)           \
  X(cuCtxPopCurrent)                        \
  X(cuCtxPushCurrent)                       \
  X(cuCtxSynchronize)                       \
  X(cuDeviceCanAccessPeer)                  \
  X(cuDeviceGet)                            \
  X(cuDeviceGetAttribute)                   \
  X(cuDeviceGetCount)                       \
  X(cuDeviceGetName)                        \
  X(cuDeviceGetUuid_v2)                     \
  X(cuDevicePrimaryCtxGetState)             \
  X(cuDevicePrimaryCtxRetain)               \
  X(cuDeviceTotalMem)                       \
  X(cuDriverGetVersion)                     \
  X(cuEventCreate)                          \
  X(cuEventDestroy)                         \
  X(cuEventQuery)                           \
  X(cuEventRecord)                          \
  X(cuEventSynchronize)                     \
  X(cuGetErrorName)                         \
  X(cuInit)                                 \
  X(cuMemAddressFree)                       \
  X(cuMemAddressReserve)                    \
  X(cuMemExportToShareableHandle)           \
  X(cuMemGetAccess)                         \
  X(cuMemGetAllocationGranularity)          \
  X(cuMemGetAllocationPropertiesFromHandle) \
  X(cuMemHostRegister)                      \
  X(cuMemImportFromShareableHandle)         \
  X(cuMemMap)                               \
  X(cuMemRelease)                           \
  X(cuMemRetainAllocationHandle)            \
  X(cuMemSetAccess)                         \
  X(cuMemUnmap)                             \
  X(cuMemcpyAsync)                          \
  X(cuMemsetD8Async)                        \
  X(cuPointerGetAttribute)                  \
  X(cuStreamCreate)                         \
  X(cuStreamSynchronize)

namespace gpumemd {

// The CUDA driver, loaded at run time and initialised. CUDA does not promise
// that a process can recover from a failed start, so only a new one tries
// again.
struct CudaDriver {
  static const absl::StatusOr<CudaDriver>& Get();

  // An error that says which `action` failed, and how.
  absl::Status Check(CUresult result, std::string_view action) const;

// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define GPUMEMD_DECLARE(name) decltype(&::name) name = nullptr;
  GPUMEMD_CUDA_FUNCTIONS(GPUMEMD_DECLARE)
#undef GPUMEMD_DECLARE
};

}  // namespace gpumemd

#endif  // GPUMEMD_PLATFORM_CUDA_DRIVER_H_
