// The fused optimizers. Part of gpumemd.h.

#ifndef GPUMEMD_C_OPTIMIZERS_H_
#define GPUMEMD_C_OPTIMIZERS_H_

#include <stdint.h>

#include "gpumemd/c/base.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct gpumemd_adam gpumemd_adam;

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

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // GPUMEMD_C_OPTIMIZERS_H_
