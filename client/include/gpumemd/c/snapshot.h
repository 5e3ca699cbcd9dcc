// Snapshots, copies of a job's weights, and loading safetensors files. Part of
// gpumemd.h.

#ifndef GPUMEMD_C_SNAPSHOT_H_
#define GPUMEMD_C_SNAPSHOT_H_

#include <stdint.h>

#include "gpumemd/c/base.h"
#include "gpumemd/c/memory.h"
#include "gpumemd/c/run.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct gpumemd_snapshot_writer gpumemd_snapshot_writer;

typedef struct {
  uint64_t written_bytes;
  uint64_t total_bytes;
  uint64_t step;
  int32_t done;
  int32_t reserved;
} gpumemd_snapshot_info;

int gpumemd_snapshot_writer_create(gpumemd_snapshot_writer** writer);
void gpumemd_snapshot_writer_release(gpumemd_snapshot_writer* writer);
int gpumemd_snapshot_writer_start(gpumemd_snapshot_writer* writer,
                                  gpumemd_run* run, const char* path,
                                  int32_t stage_on_host, void* stream);
int gpumemd_snapshot_writer_wait(gpumemd_snapshot_writer* writer,
                                 double timeout_seconds,
                                 gpumemd_snapshot_info* info);

typedef struct {
  const char* owner;  // Optional.
  double timeout_seconds;
  gpumemd_wait_callback on_wait;  // Optional.
  void* on_wait_context;
  void* stream;
} gpumemd_copy_options;

// `data` has an address on `device` for each spec.
int gpumemd_copy_weights(gpumemd_client* client, const char* job,
                         const gpumemd_tensor_spec* specs, void* const* data,
                         uint64_t count, const char* device,
                         const gpumemd_copy_options* options, uint64_t* step);

// Called about every 100 ms with bytes; with zeros during a wait. Returning 0
// gives up.
typedef int (*gpumemd_load_callback)(uint64_t done, uint64_t total,
                                     void* context);

// LoadPool of gpumemd/load.h. `device` and `progress` may be null.
int gpumemd_pool_load(gpumemd_client* client, const char* name,
                      const char* path, const char* device,
                      gpumemd_load_callback progress, void* context,
                      gpumemd_pool** pool);

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // GPUMEMD_C_SNAPSHOT_H_
