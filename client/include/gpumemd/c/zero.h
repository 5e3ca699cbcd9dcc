// DistributedFusedAdam. Part of gpumemd.h.

#ifndef GPUMEMD_C_ZERO_H_
#define GPUMEMD_C_ZERO_H_

#include <stdint.h>

#include "gpumemd/c/base.h"

#ifdef __cplusplus
extern "C" {
#endif

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // GPUMEMD_C_ZERO_H_
