// Training that survives a kill. Part of gpumemd.h.

#ifndef GPUMEMD_C_RUN_H_
#define GPUMEMD_C_RUN_H_

#include <stdint.h>

#include "gpumemd/c/base.h"
#include "gpumemd/c/memory.h"
#include "gpumemd/c/optimizers.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct gpumemd_run gpumemd_run;

typedef struct {
  uint64_t weight;
  uint32_t optimizer;
  uint32_t group;
  int32_t masked;
  int32_t master;
  int32_t master_kind;
  int32_t no_momentum;
  int32_t gradient_dtype;  // 0 for the weight's.
  uint32_t replicas;       // 0 for 1.
  int32_t state_dtype;     // 0 for float32.
  int32_t scaled_state;
  int32_t is_fragment;
  uint64_t fragment_start;
  uint64_t fragment_size;
} gpumemd_trained;

typedef struct {
  uint64_t weight;
  uint32_t optimizer;
} gpumemd_gathered;

typedef struct {
  uint64_t weight;
  const int64_t* whole_shape;
  uint32_t dimensions;
  int32_t has_start;
  uint64_t start;
} gpumemd_shard;

typedef struct {
  const gpumemd_tensor_spec* weights;
  uint64_t weight_count;
  const gpumemd_tensor_spec* buffers;
  uint64_t buffer_count;
  const gpumemd_trained* trained;  // Each optimizer's, in its order.
  uint64_t trained_count;
  const char* const* settings;  // Name, value, name, value...
  uint64_t setting_count;       // In pairs.
  const int32_t* rules;         // One per optimizer.
  uint32_t optimizer_count;
  const gpumemd_gathered* gathered;
  uint64_t gathered_count;
  const gpumemd_shard* shards;
  uint64_t shard_count;
} gpumemd_run_spec;

enum {
  GPUMEMD_RUN_FRESH = 1,
  GPUMEMD_RUN_STANDBY = 2,
  GPUMEMD_RUN_FIRST_FALLBACK_IS_OWN = 4,
};

// Returns null to accept the snapshot, or why not, in text that stays valid
// until gpumemd_run_resume returns FAILED_PRECONDITION.
typedef const char* (*gpumemd_snapshot_check)(const char* state, uint64_t bytes,
                                              int32_t ranks, void* context);

typedef struct {
  uint32_t flags;
  gpumemd_wait_callback on_wait;  // Optional.
  void* on_wait_context;
  gpumemd_communicator* group;  // Optional.
  void* stream;
  uint64_t first_step;
  const char* const* fallbacks;
  uint64_t fallback_count;
  gpumemd_snapshot_check check_snapshot;  // Optional.
  void* check_snapshot_context;
} gpumemd_run_options;

typedef struct {
  uint64_t step;
  uint64_t deaths;
  double age_seconds;
  const char* state;  // Valid for as long as the run's handle.
  uint64_t state_bytes;
  int32_t resumed;
  int32_t repaired;
  const char* snapshot;  // These two last as `state` does.
  const char* lost;
  int32_t snapshot_ranks;
} gpumemd_run_info;

// `options` may be null.
int gpumemd_run_resume(gpumemd_client* client, const char* name,
                       const char* device, const gpumemd_run_spec* spec,
                       const gpumemd_run_options* options, gpumemd_run** run);
void gpumemd_run_release(gpumemd_run* run);
int gpumemd_run_describe(gpumemd_run* run, gpumemd_run_info* info);
// These two give new handles.
int gpumemd_run_pool(gpumemd_run* run, gpumemd_pool** pool);
int gpumemd_run_optimizer(gpumemd_run* run, uint32_t index,
                          gpumemd_optimizer** optimizer);
int gpumemd_run_begin(gpumemd_run* run, const char* state, uint64_t bytes,
                      void* stream);
int gpumemd_run_update_loss_scale(gpumemd_run* run, gpumemd_loss_scale* state,
                                  const gpumemd_loss_scale_options* options);
int gpumemd_run_commit(gpumemd_run* run, const char* state, uint64_t bytes,
                       void* stream);
int gpumemd_run_clear_gradients(gpumemd_run* run, void* stream);
int gpumemd_run_close(gpumemd_run* run, void* stream);
int gpumemd_run_finish(gpumemd_run* run, void* stream);
int gpumemd_poison_runs(const char* device);

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // GPUMEMD_C_RUN_H_
