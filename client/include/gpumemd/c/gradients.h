// Gradient averaging. Part of gpumemd.h; gradient_averager.h has the contracts.

#ifndef GPUMEMD_C_GRADIENTS_H_
#define GPUMEMD_C_GRADIENTS_H_

#include <stdint.h>

#include "gpumemd/c/base.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct gpumemd_averager gpumemd_averager;

typedef struct {
  const char* name;
  uint64_t count;
  int32_t dtype;
} gpumemd_gradient_spec;

// Zeros are the defaults.
typedef struct {
  int32_t wire;
  int32_t unbatched_copy;
  int32_t keep_in_buckets;
  int32_t symmetric;
  uint64_t bucket_bytes;
  gpumemd_pool* pool;
  void* memory;
} gpumemd_averager_options;

int gpumemd_averager_bytes_needed(int32_t ranks,
                                  const gpumemd_gradient_spec* specs,
                                  uint64_t count,
                                  const gpumemd_averager_options* options,
                                  uint64_t* bytes);
int gpumemd_averager_create(gpumemd_communicator* communicator,
                            const gpumemd_gradient_spec* specs, uint64_t count,
                            const gpumemd_averager_options* options,
                            void* stream, gpumemd_averager** averager);
void gpumemd_averager_release(gpumemd_averager* averager);

int gpumemd_averager_home(gpumemd_averager* averager, uint64_t index,
                          void** home);
int gpumemd_averager_progress(gpumemd_averager* averager,
                              uint64_t* started_buckets, uint64_t* buckets);
int gpumemd_averager_ready(gpumemd_averager* averager, uint64_t index,
                           void* gradient, void* stream);
// `wanted` has room for `count` indices.
int gpumemd_averager_finish(gpumemd_averager* averager, void* const* gradients,
                            uint64_t count, void* stream, uint64_t* wanted,
                            uint64_t* wanted_count);
int gpumemd_averager_fetch(gpumemd_averager* averager, void* const* gradients,
                           uint64_t count, void* stream);
int gpumemd_averager_cancel(gpumemd_averager* averager, void* stream);

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // GPUMEMD_C_GRADIENTS_H_
