// The C ABI. Each function does what the C++ method of the same name does, and
// the C++ headers hold the full contracts.
//
// A function that can fail returns 0 or a canonical gRPC status code, and then
// gpumemd_last_error says why. Handles are released by their own function,
// which takes null too. Strings are UTF-8. A stream is a cudaStream_t, and a
// device is "host", "cpu", "cuda", "cuda:N" or a GPU's UUID.

#ifndef GPUMEMD_GPUMEMD_H_
#define GPUMEMD_GPUMEMD_H_

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct gpumemd_client gpumemd_client;
typedef struct gpumemd_pool gpumemd_pool;
typedef struct gpumemd_tensor gpumemd_tensor;
typedef struct gpumemd_adam gpumemd_adam;
typedef struct gpumemd_communicator gpumemd_communicator;
typedef struct gpumemd_run gpumemd_run;
struct DLManagedTensor;

// The message of this thread's last failure; valid until its next one.
const char* gpumemd_last_error(void);
const char* gpumemd_version(void);
int32_t gpumemd_gpu_count(void);

// ---- Memory ----

// A dtype is a number; `name` is PyTorch's, such as "float32".
int gpumemd_dtype_parse(const char* name, int32_t* dtype);
// Empty for a number that is no dtype.
const char* gpumemd_dtype_name(int32_t dtype);

typedef struct {
  const char* name;
  int32_t dtype;
  int32_t rank;
  const int64_t* shape;
  const int64_t* strides;  // In elements; null for row-major.
} gpumemd_tensor_spec;

typedef struct {
  gpumemd_tensor_spec spec;  // Valid for as long as the tensor's handle.
  void* data;
  uint64_t bytes;
  int32_t gpu;  // The CUDA ordinal, or -1 for the host.
  int32_t read_only;
} gpumemd_tensor_info;

typedef struct {
  uint64_t allocated_bytes;
  uint64_t reserved_bytes;
  uint64_t segments;
} gpumemd_allocator_stats;

// Called about every 100 ms during a wait. Returning 0 gives up.
typedef int (*gpumemd_wait_callback)(const char* reason, void* context);

enum {
  GPUMEMD_POOL_DURABLE = 1,
  GPUMEMD_POOL_READ_ONLY = 2,
  GPUMEMD_POOL_ADOPT = 4,
  GPUMEMD_POOL_STAGED = 8,
  GPUMEMD_POOL_SHARED = 16,  // As Client::OpenShared.
};

typedef struct {
  uint32_t flags;
  double wait_seconds;
  gpumemd_wait_callback on_wait;  // Optional.
  void* on_wait_context;
  double ttl_seconds;  // 0 for none.
  const char* owner;   // Optional.
  const char* const* shared_with;
  uint64_t shared_with_count;
  const char* const* labels;  // Key, value, key, value...
  uint64_t label_count;       // In pairs.
} gpumemd_pool_options;

typedef struct {
  uint64_t bytes;
  double copy_seconds;
  double total_seconds;
} gpumemd_transfer_stats;

// A null directory means the default.
int gpumemd_connect(const char* directory, gpumemd_client** client);
void gpumemd_client_release(gpumemd_client* client);

// `options` may be null.
int gpumemd_pool_open(gpumemd_client* client, const char* name,
                      const char* device, const gpumemd_pool_options* options,
                      gpumemd_pool** pool);
void gpumemd_pool_release(gpumemd_pool* pool);
int gpumemd_pool_delete(gpumemd_pool* pool);
// The CUDA ordinal, or -1 for the host.
int gpumemd_pool_gpu(gpumemd_pool* pool, int32_t* gpu);
int gpumemd_pool_read_only(gpumemd_pool* pool, int32_t* read_only);

int gpumemd_pool_publish(gpumemd_pool* pool);
int gpumemd_pool_finish_loading(gpumemd_pool* pool);
int gpumemd_pool_wait_for_version(gpumemd_pool* pool, uint64_t version,
                                  double timeout_seconds, uint64_t* reached);

// `stats` may be null.
int gpumemd_pool_sleep(gpumemd_pool* pool, int32_t discard,
                       double timeout_seconds, gpumemd_transfer_stats* stats);
int gpumemd_pool_wake(gpumemd_pool* pool, gpumemd_transfer_stats* stats);
int gpumemd_pool_asleep(gpumemd_pool* pool, int32_t* asleep);
int gpumemd_pool_safe_point(gpumemd_pool* pool, double timeout_seconds);

// Both fill `tensors` with `count` handles, or with none.
int gpumemd_pool_get_or_create_tensors(gpumemd_pool* pool,
                                       const gpumemd_tensor_spec* specs,
                                       uint64_t count,
                                       gpumemd_tensor** tensors);
int gpumemd_pool_find_tensors(gpumemd_pool* pool, const char* const* names,
                              uint64_t count, gpumemd_tensor** tensors);
// Sets `count` to the number of tensors, and gives the first `capacity`.
int gpumemd_pool_list_tensors(gpumemd_pool* pool, uint64_t capacity,
                              gpumemd_tensor** tensors, uint64_t* count);

int gpumemd_tensor_describe(const gpumemd_tensor* tensor,
                            gpumemd_tensor_info* info);
// Gives a DLPack tensor for each, which keeps the memory until its deleter is
// called. 8-bit floats appear as uint8.
int gpumemd_tensors_export(gpumemd_tensor* const* tensors, uint64_t count,
                           struct DLManagedTensor** exported);
// Calls the deleter of one that no consumer took.
void gpumemd_export_release(struct DLManagedTensor* exported);
void gpumemd_tensors_release(gpumemd_tensor* const* tensors, uint64_t count);

int gpumemd_pool_allocate(gpumemd_pool* pool, uint64_t bytes, void* stream,
                          void** block);
int gpumemd_pool_free(gpumemd_pool* pool, void* block);
int gpumemd_pool_record_stream(gpumemd_pool* pool, void* block, void* stream);
int gpumemd_pool_trim(gpumemd_pool* pool);
int gpumemd_pool_stats(gpumemd_pool* pool, gpumemd_allocator_stats* stats);

// ---- FusedAdam ----

typedef struct {
  double learning_rate;
  double beta1;
  double beta2;
  double epsilon;
  double weight_decay;
  int32_t adam_w_mode;
  int32_t bias_correction;
} gpumemd_adam_options;

typedef struct {
  int32_t dtype;
  uint32_t group;
  uint64_t size;
  void* weight;
  void* gradient;
  float* exp_avg;
  float* exp_avg_sq;
  int64_t* step_count;
  uint8_t* mask;
  int32_t masked;
} gpumemd_parameter;

typedef struct {
  const gpumemd_adam_options* groups;
  uint64_t group_count;
  const void* const* gradients;  // One per parameter; or null for their own.
  double gradient_factor;        // 1 for none.
  double max_grad_norm;
  const float* loss_scale;
  const float* found_inf;
  float* report;
} gpumemd_step_input;

int gpumemd_adam_create(const char* device, const gpumemd_parameter* parameters,
                        uint64_t count, void* stream, gpumemd_adam** adam);
void gpumemd_adam_release(gpumemd_adam* adam);
int gpumemd_adam_step(gpumemd_adam* adam, const gpumemd_step_input* input,
                      void* stream);
int gpumemd_adam_prune(gpumemd_adam* adam, uint64_t parameter, uint64_t stride,
                       void* stream);
// Copies out the optimizer's parameters, of which there must be `count`.
int gpumemd_adam_parameters(gpumemd_adam* adam, gpumemd_parameter* parameters,
                            uint64_t count);

// ---- Communicator ----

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

// ---- Run ----

typedef struct {
  uint64_t weight;
  uint32_t optimizer;
  uint32_t group;
  int32_t masked;
} gpumemd_trained;

typedef struct {
  const gpumemd_tensor_spec* weights;
  uint64_t weight_count;
  const gpumemd_tensor_spec* buffers;
  uint64_t buffer_count;
  const gpumemd_trained* trained;  // Each optimizer's, in its order.
  uint64_t trained_count;
  const char* const* settings;  // Name, value, name, value...
  uint64_t setting_count;       // In pairs.
  uint32_t optimizer_count;
} gpumemd_run_spec;

enum {
  GPUMEMD_RUN_FRESH = 1,
  GPUMEMD_RUN_STANDBY = 2,
};

typedef struct {
  uint32_t flags;
  gpumemd_wait_callback on_wait;  // Optional.
  void* on_wait_context;
  gpumemd_communicator* group;  // Optional.
  void* stream;
} gpumemd_run_options;

typedef struct {
  uint64_t step;
  uint64_t deaths;
  double age_seconds;
  const char* state;  // Valid for as long as the run's handle.
  uint64_t state_bytes;
  int32_t resumed;
  int32_t repaired;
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
                          gpumemd_adam** adam);
int gpumemd_run_begin(gpumemd_run* run, const char* state, uint64_t bytes,
                      void* stream);
int gpumemd_run_commit(gpumemd_run* run, const char* state, uint64_t bytes,
                       void* stream);
int gpumemd_run_clear_gradients(gpumemd_run* run, void* stream);
int gpumemd_run_close(gpumemd_run* run, void* stream);
int gpumemd_run_finish(gpumemd_run* run, void* stream);

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // GPUMEMD_GPUMEMD_H_
