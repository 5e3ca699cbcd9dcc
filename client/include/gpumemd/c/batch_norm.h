// Batch normalisation over several ranks. Part of gpumemd.h.

#ifndef GPUMEMD_C_BATCH_NORM_H_
#define GPUMEMD_C_BATCH_NORM_H_

#include <stdint.h>

#include "gpumemd/c/base.h"

#ifdef __cplusplus
extern "C" {
#endif

// The structs are those of sync_batch_norm.h.
typedef struct gpumemd_batch_norm gpumemd_batch_norm;

typedef struct {
  int64_t outer;
  int64_t channels;
  int64_t inner;
  int32_t dtype;
} gpumemd_batch_shape;

typedef struct {
  gpumemd_batch_shape shape;
  const void* input;
  const void* weight;
  float* saved;
  void* workspace;
  int32_t statistics;
  int32_t parameter_dtype;
} gpumemd_batch_norm_input;

typedef struct {
  void* output;
  const void* bias;
  const void* residual;
  void* running_mean;
  void* running_variance;
  int64_t* batches;
  double epsilon;
  double momentum;
  int32_t running_dtype;
  int32_t relu;
} gpumemd_batch_norm_forward_arguments;

typedef struct {
  const void* output_gradient;
  const void* relu_output;
  void* input_gradient;
  void* residual_gradient;
  void* weight_gradient;
  void* bias_gradient;
} gpumemd_batch_norm_backward_arguments;

int gpumemd_batch_norm_create(const gpumemd_communicator* communicator,
                              gpumemd_batch_norm** norm);
void gpumemd_batch_norm_release(gpumemd_batch_norm* norm);
int gpumemd_batch_norm_workspace_bytes(const gpumemd_batch_norm* norm,
                                       const gpumemd_batch_shape* shape,
                                       uint64_t* bytes);
int gpumemd_batch_norm_forward(
    gpumemd_batch_norm* norm, const gpumemd_batch_norm_input* input,
    const gpumemd_batch_norm_forward_arguments* forward, void* stream);
int gpumemd_batch_norm_backward(
    gpumemd_batch_norm* norm, const gpumemd_batch_norm_input* input,
    const gpumemd_batch_norm_backward_arguments* backward, void* stream);

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // GPUMEMD_C_BATCH_NORM_H_
