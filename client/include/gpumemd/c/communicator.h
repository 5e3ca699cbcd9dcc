// Collectives. Part of gpumemd.h; communicator.h has the contracts.

#ifndef GPUMEMD_C_COMMUNICATOR_H_
#define GPUMEMD_C_COMMUNICATOR_H_

#include <stdint.h>

#include "gpumemd/c/base.h"
#include "gpumemd/c/memory.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
  GPUMEMD_SUM,
  GPUMEMD_MEAN,
  GPUMEMD_MIN,
  GPUMEMD_MAX,
  GPUMEMD_PRODUCT,
};

enum {
  GPUMEMD_ALL_REDUCE,
  GPUMEMD_REDUCE,
  GPUMEMD_BROADCAST,  // In place, in `receive`.
  GPUMEMD_ALL_GATHER,
  GPUMEMD_REDUCE_SCATTER,
  GPUMEMD_ALL_TO_ALL,
  GPUMEMD_SEND_RECEIVE,
  GPUMEMD_BARRIER,
};

// The size of the buffers in which a callback leaves text, ended by a NUL.
enum { GPUMEMD_TEXT_BYTES = 1024 };

typedef struct {
  int32_t kind;
  int32_t dtype;
  const void* send;
  void* receive;
  uint64_t count;
  int32_t op;
  int32_t root;
  int32_t to;  // For GPUMEMD_SEND_RECEIVE; -1 leaves that half out.
  int32_t from;
  void* stream;
} gpumemd_collective;

// Posts `line`, or reads the notice into `text` if `line` is null. Returns 0,
// or a status code with its message in `text`.
typedef int (*gpumemd_board_callback)(const char* line, char* text,
                                      void* context);

// Null strings and a timeout of 0 are the defaults.
typedef struct {
  int32_t rank;
  // 0 takes rank and size from the launcher, and its rendezvous too unless one
  // is given here.
  int32_t size;
  const char* rendezvous_directory;
  const char* rendezvous_address;
  int32_t rendezvous_daemon;
  gpumemd_board_callback rendezvous_board;
  void* board_context;
  const char* name;
  const char* address;
  double timeout_seconds;
  gpumemd_wait_callback on_wait;  // Optional.
  void* wait_context;
} gpumemd_communicator_options;

// The caller's own collectives. `gpu` is an ordinal, or -1 for the host. Each
// callback that returns an int returns 0, or a status code with its message in
// `error`.
typedef struct gpumemd_external_group {
  int32_t rank;
  int32_t size;
  const char* name;
  void* context;
  int (*run)(void* context, const gpumemd_collective* call, int32_t gpu,
             char* error);
  // Fills `part`, unless this rank's color is negative.
  int (*split)(void* context, const int32_t* colors,
               struct gpumemd_external_group* part, char* error);
  // The rest is optional. This is asked until it gives an ncclComm_t, and that
  // is used until the caller sets `*nccl_gone`.
  void* (*nccl_comm)(void* context, int32_t gpu);
  const volatile int32_t* nccl_gone;
  void (*release)(void* context);
} gpumemd_external_group;

typedef struct {
  int32_t rank;
  int32_t size;
  char backend[64];
} gpumemd_communicator_info;

typedef struct {
  int32_t intra_rank;
  int32_t intra_size;
  int32_t inter_rank;
  int32_t inter_size;
} gpumemd_placement;

int gpumemd_communicator_create(const char* device,
                                const gpumemd_communicator_options* options,
                                gpumemd_communicator** communicator);
// A null `group` gives a group of one that needs no library.
int gpumemd_communicator_wrap(const char* device,
                              const gpumemd_external_group* group,
                              gpumemd_communicator** communicator);
int gpumemd_communicator_on(gpumemd_communicator* communicator,
                            const char* device, gpumemd_communicator** bound);
int gpumemd_communicator_split(gpumemd_communicator* communicator,
                               int32_t color, int32_t key,
                               gpumemd_communicator** part);
int gpumemd_communicator_close(gpumemd_communicator* communicator);
int gpumemd_communicator_abort(gpumemd_communicator* communicator);
void gpumemd_communicator_release(gpumemd_communicator* communicator);

int gpumemd_communicator_describe(gpumemd_communicator* communicator,
                                  gpumemd_communicator_info* info);
int gpumemd_communicator_placement(gpumemd_communicator* communicator,
                                   gpumemd_placement* placement);
// 0 until the group breaks or closes.
int gpumemd_communicator_status(gpumemd_communicator* communicator);

int gpumemd_communicator_run(gpumemd_communicator* communicator,
                             const gpumemd_collective* call);
// A sum in place.
int gpumemd_communicator_all_reduce(gpumemd_communicator* communicator,
                                    void* data, uint64_t count, int32_t dtype,
                                    void* stream);
int gpumemd_communicator_synchronize(gpumemd_communicator* communicator,
                                     void* stream);

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // GPUMEMD_C_COMMUNICATOR_H_
