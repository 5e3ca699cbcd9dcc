// Registering pools with NCCL. Part of gpumemd.h.

#ifndef GPUMEMD_C_REGISTRATION_H_
#define GPUMEMD_C_REGISTRATION_H_

#include <stdint.h>

#include "gpumemd/c/base.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct gpumemd_registration gpumemd_registration;

// As gpumemd::BufferReport, whose enums give `kind` and `path`.
typedef struct {
  const char* pool;
  void* data;
  uint64_t bytes;
  int32_t kind;
  int32_t path;
  uint64_t calls;
  uint64_t calls_on_path;
  const char* reason;
} gpumemd_buffer_report;

// `report` is valid only during the call.
typedef void (*gpumemd_report_callback)(const gpumemd_buffer_report* report,
                                        void* context);

// As Registration::Create. `agreement` may be null.
int gpumemd_registration_create(gpumemd_pool* pool,
                                gpumemd_communicator* communicator,
                                int32_t symmetric,
                                gpumemd_communicator* agreement,
                                gpumemd_registration** registration);
// Whether this rank's GPU has NVLS. If any rank's has, the pool's sleep is
// collective, and uses `agreement`, for plain buffers too.
int gpumemd_registration_may_use_nvls(gpumemd_communicator* communicator,
                                      int32_t* may_use);
// The handle must still be released.
int gpumemd_registration_end(gpumemd_registration* registration);
void gpumemd_registration_release(gpumemd_registration* registration);

// Calls `callback` for each buffer; of all registrations if given null.
int gpumemd_registration_report(gpumemd_registration* registration,
                                gpumemd_report_callback callback,
                                void* context);

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // GPUMEMD_C_REGISTRATION_H_
