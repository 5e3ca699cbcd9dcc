// The allocator that PyTorch plugs in. Part of gpumemd.h.

#ifndef GPUMEMD_C_ALLOCATOR_H_
#define GPUMEMD_C_ALLOCATOR_H_

#include <stdint.h>

#include "gpumemd/c/base.h"
#include "gpumemd/c/registration.h"

#ifdef __cplusplus
extern "C" {
#endif

// Memory for PyTorch, in an ephemeral pool of its own on each device. PyTorch
// passes its hooks no context, so a process can have 128 at a time.
typedef struct gpumemd_allocator gpumemd_allocator;

enum {
  // It splits and reuses segments, as the process's only allocator must.
  // Otherwise each block is a segment, for PyTorch's own cache to split.
  GPUMEMD_ALLOCATOR_CACHING = 1,
  // As Pool::AllocateSegment's `ordered`, which symmetric windows need.
  GPUMEMD_ALLOCATOR_ORDERED = 2,
};

// The addresses of C++ functions, for CUDAPluggableAllocator and no C caller:
// `allocate` throws std::runtime_error, since PyTorch has no other way to hear
// why it failed. Without caching it returns null for lack of room, so that
// PyTorch empties its cache and tries again. Device -1 is the host.
typedef struct {
  void* allocate;       // void*(size_t bytes, int device, Stream)
  void* free;           // void(void* block, size_t bytes, int device, Stream)
  void* record_stream;  // void(void* block, Stream)
  void* empty_cache;    // void()
} gpumemd_allocator_hooks;

typedef struct {
  uint64_t allocations;
  uint64_t frees;
  uint64_t allocated_bytes;  // As PyTorch asked for them.
  uint64_t peak_allocated_bytes;
  uint64_t reserved_bytes;
  uint64_t failures;
  char last_failure[1024];
} gpumemd_allocator_counters;

int gpumemd_allocator_create(uint32_t flags, gpumemd_allocator** allocator);
// Its pools go when its last block is freed.
void gpumemd_allocator_release(gpumemd_allocator* allocator);

int gpumemd_allocator_get_hooks(gpumemd_allocator* allocator,
                                gpumemd_allocator_hooks* hooks);
int gpumemd_allocator_get_counters(gpumemd_allocator* allocator,
                                   gpumemd_allocator_counters* counters);
// Opens it if need be. `name` gets its name, and must hold 256 bytes.
int gpumemd_allocator_pool(gpumemd_allocator* allocator, int32_t device,
                           char* name, gpumemd_pool** pool);
// Keeps the registration for as long as the allocator's pools.
int gpumemd_allocator_keep(gpumemd_allocator* allocator,
                           gpumemd_registration* registration);
// Has each safe point call `check` before it consents to the sleep of a pool
// that the allocator opens from here on. Unless that returns 0, the pool stays
// awake, for the reason that it has left in `error`, which holds 1024 bytes. It
// must not use the pool.
int gpumemd_allocator_set_sleep_check(gpumemd_allocator* allocator,
                                      int (*check)(char* error));
// From here on, freeing does nothing. For the time of exit, when PyTorch's
// objects die in any order.
void gpumemd_allocators_stop(void);

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // GPUMEMD_C_ALLOCATOR_H_
