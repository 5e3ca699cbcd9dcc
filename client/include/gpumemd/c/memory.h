// Pools and their tensors. Part of gpumemd.h.

#ifndef GPUMEMD_C_MEMORY_H_
#define GPUMEMD_C_MEMORY_H_

#include <stdint.h>

#include "gpumemd/c/base.h"

#ifdef __cplusplus
extern "C" {
#endif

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
int gpumemd_client_safe_point(gpumemd_client* client, double timeout_seconds);

// `options` may be null.
int gpumemd_pool_open(gpumemd_client* client, const char* name,
                      const char* device, const gpumemd_pool_options* options,
                      gpumemd_pool** pool);
void gpumemd_pool_release(gpumemd_pool* pool);
int gpumemd_pool_delete(gpumemd_pool* pool);
// The CUDA ordinal, or -1 for the host.
int gpumemd_pool_gpu(gpumemd_pool* pool, int32_t* gpu);
int gpumemd_pool_read_only(gpumemd_pool* pool, int32_t* read_only);
// Null if the pool has no such label. It is valid for as long as the handle.
int gpumemd_pool_label(gpumemd_pool* pool, const char* key, const char** value);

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
// called. Floats of 8 bits or fewer appear as uint8.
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

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // GPUMEMD_C_MEMORY_H_
