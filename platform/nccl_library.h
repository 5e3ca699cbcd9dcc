#ifndef GPUMEMD_PLATFORM_NCCL_LIBRARY_H_
#define GPUMEMD_PLATFORM_NCCL_LIBRARY_H_

#include "absl/status/statusor.h"

namespace gpumemd {

// NCCL's dlopen handle, never closed: the copy that the process has loaded
// already, else $GPUMEMD_NCCL_LIBRARY, else the one on the loader's path.
// Thread-safe. Every success gives the same handle.
absl::StatusOr<void*> NcclLibrary();

// Such as 22809 for NCCL 2.28.9.
absl::StatusOr<int> NcclVersion();

}  // namespace gpumemd

#endif  // GPUMEMD_PLATFORM_NCCL_LIBRARY_H_
