// Batch normalisation over several ranks. Part of gpumemd.h.

#ifndef GPUMEMD_C_BATCH_NORM_H_
#define GPUMEMD_C_BATCH_NORM_H_

#include <stdint.h>

#include "gpumemd/c/base.h"

#ifdef __cplusplus
extern "C" {
#endif

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // GPUMEMD_C_BATCH_NORM_H_
