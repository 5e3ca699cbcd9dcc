// The handles that several parts share, and errors. Part of gpumemd.h.

#ifndef GPUMEMD_C_BASE_H_
#define GPUMEMD_C_BASE_H_

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct gpumemd_client gpumemd_client;
typedef struct gpumemd_pool gpumemd_pool;
typedef struct gpumemd_tensor gpumemd_tensor;
typedef struct gpumemd_communicator gpumemd_communicator;
struct DLManagedTensor;

// The message of this thread's last failure; valid until its next one.
const char* gpumemd_last_error(void);
const char* gpumemd_version(void);
int32_t gpumemd_gpu_count(void);

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // GPUMEMD_C_BASE_H_
