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

enum {
  GPUMEMD_STATE_WEIGHT = 0,
  GPUMEMD_STATE_OPTIMIZER = 1,
  GPUMEMD_STATE_BUFFER = 2,
};

enum {
  GPUMEMD_STATE_ON_HOST = 1,
  GPUMEMD_STATE_FROZEN = 2,
  GPUMEMD_STATE_ALLOW_NON_FINITE = 4,
  GPUMEMD_STATE_SLICE = 8,  // The fields from whole_rank on are set.
  GPUMEMD_STATE_PER_RANK = 16,
  GPUMEMD_STATE_BITS = 32,
};

// A StateTensor of gpumemd/state_table.h. All but `spec` may be zero.
typedef struct {
  gpumemd_tensor_spec spec;
  int32_t role;
  uint32_t flags;
  void* data;
  const char* storage;
  uint64_t storage_offset;
  uint64_t storage_bytes;
  const char* whole;
  const char* scales;
  int64_t whole_rank;
  const int64_t* whole_shape;
  const int64_t* whole_strides;
  uint64_t slice_start;
  uint64_t slice_count;
  const char* shared_pool;
  const char* shared_name;
} gpumemd_state_tensor;

typedef struct {
  const gpumemd_state_tensor* tensors;
  uint64_t tensor_count;
  const char* const* settings;  // Name, value, name, value...
  uint64_t setting_count;       // In pairs.
  const char* description;
  uint64_t description_bytes;
} gpumemd_state_table;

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
  int32_t reserved[5];  // Zeros.
} gpumemd_trained;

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
  uint64_t reserved[2];  // Zeros.
  const gpumemd_shard* shards;
  uint64_t shard_count;
} gpumemd_run_spec;

enum {
  GPUMEMD_RUN_FRESH = 1,
  GPUMEMD_RUN_STANDBY = 2,
  GPUMEMD_RUN_FIRST_FALLBACK_IS_OWN = 4,
  GPUMEMD_RUN_NO_HOST_COPIES = 8,
  GPUMEMD_RUN_KEEP_FIRST_STATE = 16,
  GPUMEMD_RUN_CHECKPOINT_IS_NAMED = 32,
};

// Returns null to accept the snapshot, or why not, in text that stays valid
// until the call that asked returns FAILED_PRECONDITION.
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

// The rest of RunOptions. Zeros and nulls give the defaults.
typedef struct {
  uint64_t copy_every;
  double ttl_seconds;
  const char* go_back;
  const char* checkpoint_lineage;
  const char* fingerprint;
} gpumemd_run_more_options;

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

enum {
  GPUMEMD_SOURCE_NONE = 0,
  GPUMEMD_SOURCE_LIVE = 1,
  GPUMEMD_SOURCE_HOST_COPY = 2,
  GPUMEMD_SOURCE_SNAPSHOT = 3,
};

enum {
  GPUMEMD_REQUEST_NONE = 0,
  GPUMEMD_REQUEST_APPLIED = 1,
  GPUMEMD_REQUEST_APPLIED_EARLIER = 2,
};

// RunProgress, and from `steps_lost` on the rest of Recovery. The strings are
// valid until the next gpumemd_run_progress.
typedef struct {
  uint64_t usable_step;
  int64_t copied_step;  // -1 for none.
  uint64_t copy_every;
  int64_t diverged_at;  // -1 for none.
  const char* divergence;
  const char* unprotected;
  uint64_t steps_lost;
  int32_t source;
  int32_t request;
  const char* request_note;
} gpumemd_run_progress_info;

// Says which launch this process belongs to, for a program that chooses among
// checkpoints before it opens `job`. `id` is 0 where no launcher tells.
// `restarted` is set if the launcher says that this is not its first attempt,
// and `repeated` if this process has started the job before.
int gpumemd_launch_describe(const char* job, uint64_t* id, int32_t* restarted,
                            int32_t* repeated);

// In these three, `options` and `more` may be null.
int gpumemd_run_resume_table(gpumemd_client* client, const char* name,
                             const char* device,
                             const gpumemd_state_table* table,
                             const gpumemd_run_options* options,
                             const gpumemd_run_more_options* more,
                             gpumemd_run** run);
int gpumemd_run_open(gpumemd_client* client, const char* name,
                     const char* device, const gpumemd_run_options* options,
                     const gpumemd_run_more_options* more, gpumemd_run** run);
int gpumemd_run_resume(gpumemd_client* client, const char* name,
                       const char* device, const gpumemd_run_spec* spec,
                       const gpumemd_run_options* options, gpumemd_run** run);
int gpumemd_run_attach(gpumemd_run* run, const gpumemd_state_table* table,
                       void* stream);
void gpumemd_run_release(gpumemd_run* run);
int gpumemd_run_describe(gpumemd_run* run, gpumemd_run_info* info);
int gpumemd_run_progress(gpumemd_run* run, int32_t wait,
                         gpumemd_run_progress_info* info);
// The text is valid until this is called again.
int gpumemd_run_lineage(gpumemd_run* run, const char** lineage);
// What `table` points to is valid until the run's table is replaced, or this is
// called again. Strides are filled in, and no string is null.
int gpumemd_run_table(gpumemd_run* run, gpumemd_state_table* table);
int gpumemd_run_set_table(gpumemd_run* run, const gpumemd_state_table* table);
int gpumemd_run_set_data(gpumemd_run* run, void* const* data, uint64_t count);
// These four give new handles. Null `indices` stands for 0, 1, 2...
int gpumemd_run_tensors(gpumemd_run* run, const uint64_t* indices,
                        uint64_t count, gpumemd_tensor** tensors);
int gpumemd_run_storages(gpumemd_run* run, const uint64_t* indices,
                         uint64_t count, gpumemd_tensor** storages);
int gpumemd_run_pool(gpumemd_run* run, gpumemd_pool** pool);
int gpumemd_run_optimizer(gpumemd_run* run, uint32_t index,
                          gpumemd_optimizer** optimizer);
int gpumemd_run_begin(gpumemd_run* run, const char* state, uint64_t bytes,
                      void* stream);
int gpumemd_run_before_update(gpumemd_run* run, void* stream);
int gpumemd_run_update_loss_scale(gpumemd_run* run, gpumemd_loss_scale* state,
                                  const gpumemd_loss_scale_options* options);
int gpumemd_run_commit(gpumemd_run* run, const char* state, uint64_t bytes,
                       void* stream);
int gpumemd_run_protect(gpumemd_run* run);
int gpumemd_run_close(gpumemd_run* run, void* stream);
int gpumemd_run_finish(gpumemd_run* run, void* stream);
int gpumemd_poison_runs(const char* device);

// For the tests' controls, which show that each check is needed: turns off the
// comparing of digests (1) or the ranks' confirmation (2), in this process.
void gpumemd_private_disable_checks(uint32_t checks);

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // GPUMEMD_C_RUN_H_
