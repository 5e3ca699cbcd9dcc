// Collectives. Part of gpumemd.h.

#ifndef GPUMEMD_C_COMMUNICATOR_H_
#define GPUMEMD_C_COMMUNICATOR_H_

#include <stdint.h>

#include "gpumemd/c/base.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
  int32_t rank;
  int32_t size;
  const char* rendezvous_directory;
  const char* address;     // Null for the default.
  double timeout_seconds;  // 0 for the default.
} gpumemd_communicator_options;

int gpumemd_communicator_create(const char* device,
                                const gpumemd_communicator_options* options,
                                gpumemd_communicator** communicator);
void gpumemd_communicator_release(gpumemd_communicator* communicator);
int gpumemd_communicator_register(gpumemd_communicator* communicator,
                                  const gpumemd_tensor* tensor);
int gpumemd_communicator_all_reduce(gpumemd_communicator* communicator,
                                    void* data, uint64_t count, int32_t dtype,
                                    void* stream);
int gpumemd_communicator_synchronize(gpumemd_communicator* communicator,
                                     void* stream);

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // GPUMEMD_C_COMMUNICATOR_H_
