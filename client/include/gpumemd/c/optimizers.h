// The fused optimizers. Part of gpumemd.h.

#ifndef GPUMEMD_C_OPTIMIZERS_H_
#define GPUMEMD_C_OPTIMIZERS_H_

#include <stdint.h>

#include "gpumemd/c/base.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct gpumemd_optimizer gpumemd_optimizer;
typedef struct gpumemd_multi_tensor gpumemd_multi_tensor;

enum {
  GPUMEMD_RULE_ADAM,
  GPUMEMD_RULE_SGD,
  GPUMEMD_RULE_LAMB,
  GPUMEMD_RULE_NOVOGRAD,
  GPUMEMD_RULE_ADAGRAD,
  GPUMEMD_RULE_MUON,
};

enum {
  GPUMEMD_GROUP_DECOUPLED_DECAY = 1,
  GPUMEMD_GROUP_BIAS_CORRECTION = 2,
  GPUMEMD_GROUP_GRADIENT_AVERAGING = 4,
  GPUMEMD_GROUP_NESTEROV = 8,
  GPUMEMD_GROUP_ALWAYS_ADAPT = 16,
  GPUMEMD_GROUP_MAX_NORM = 32,
  GPUMEMD_GROUP_NORM_STARTS_AT_ZERO = 64,
  GPUMEMD_GROUP_UNSCALE_GRADIENTS = 128,
  GPUMEMD_GROUP_MAXIMIZE = 256,
};

enum {
  GPUMEMD_MASTER_FOLLOWING,
  GPUMEMD_MASTER_LEADING,
  GPUMEMD_MASTER_REMAINDER,
};

enum { GPUMEMD_MEASURE_SUM_OF_SQUARES, GPUMEMD_MEASURE_LARGEST_MAGNITUDE };

typedef struct {
  double learning_rate;
  double beta1;
  double beta2;
  double epsilon;
  double weight_decay;
  double dampening;
  uint32_t flags;
  const float* device_learning_rate;
} gpumemd_group_options;

typedef struct {
  void* data;
  int32_t dtype;  // 0 for float32.
  float* scales;
} gpumemd_state_array;

typedef struct {
  int32_t dtype;
  int32_t gradient_dtype;  // 0 for the weight's.
  uint64_t size;
  void* weight;
  void* gradient;
  gpumemd_state_array master;
  gpumemd_state_array first_moment;
  gpumemd_state_array second_moment;
  float* gradient_norm;
  int64_t* step_count;
  uint8_t* mask;
  int32_t masked;
  int32_t master_kind;
  uint32_t group;
  uint32_t replicas;  // 0 for 1.
} gpumemd_parameter;

typedef struct {
  const gpumemd_group_options* groups;
  uint64_t group_count;
  const void* const* gradients;  // One per parameter; or null for their own.
  double gradient_factor;        // 1 for none.
  double max_grad_norm;
  gpumemd_communicator* const* mesh;
  uint64_t mesh_count;
  const float* loss_scale;
  const float* found_inf;
  const double* squared_norm;
  float* report;
  float* overflow;
} gpumemd_step_input;

// The rest of a Parameter. All zeros leave a parameter as it is, but for `key`.
typedef struct {
  gpumemd_state_array largest_moment;
  uint32_t rows;
  uint32_t columns;
  int32_t column_major;
  int32_t sharded;
  uint64_t key;
} gpumemd_parameter_details;

typedef struct {
  const gpumemd_communicator* shards;    // Or null.
  const gpumemd_communicator* replicas;  // Or null.
  uint64_t scratch_limit;                // 0 for the default.
  int32_t ranks_agree;
} gpumemd_muon_options;

// An option of one group that gpumemd_group_options has no field for. The names
// are "learning_rate_decay", "muon_scaling", and "newton_schulz." with "a",
// "b", "c" or "steps".
typedef struct {
  uint64_t group;
  const char* name;
  double value;
} gpumemd_named_option;

// For a moment in host memory.
int gpumemd_state_array_decode(const gpumemd_state_array* array, uint64_t size,
                               float* values);
int gpumemd_state_array_encode(const gpumemd_state_array* array, uint64_t size,
                               const float* values);

int gpumemd_optimizer_create(const char* device, int32_t rule,
                             const gpumemd_parameter* parameters,
                             uint64_t count, void* stream,
                             gpumemd_optimizer** optimizer);
// `details` is null, or has one for each parameter. `muon` may be null.
int gpumemd_optimizer_create_with(const char* device, int32_t rule,
                                  const gpumemd_parameter* parameters,
                                  const gpumemd_parameter_details* details,
                                  uint64_t count,
                                  const gpumemd_muon_options* muon,
                                  void* stream, gpumemd_optimizer** optimizer);
void gpumemd_optimizer_release(gpumemd_optimizer* optimizer);
// The library's name lasts as long as the optimizer.
int gpumemd_optimizer_describe(gpumemd_optimizer* optimizer,
                               uint64_t* scratch_bytes,
                               const char** product_library);
int gpumemd_optimizer_step(gpumemd_optimizer* optimizer,
                           const gpumemd_step_input* input, void* stream);
// `scratch` may be null.
int gpumemd_optimizer_step_with(gpumemd_optimizer* optimizer,
                                const gpumemd_step_input* input,
                                const gpumemd_named_option* options,
                                uint64_t option_count, void* scratch,
                                void* stream);
int gpumemd_optimizer_squared_norm(gpumemd_optimizer* optimizer,
                                   const gpumemd_step_input* input,
                                   double* result, void* stream);
int gpumemd_optimizer_set_mask(gpumemd_optimizer* optimizer, uint64_t parameter,
                               const uint8_t* mask, void* stream);
// Copies out the optimizer's parameters, of which there must be `count`.
int gpumemd_optimizer_parameters(gpumemd_optimizer* optimizer,
                                 gpumemd_parameter* parameters, uint64_t count);

typedef struct {
  float scale;
  float overflow;
  int32_t good_steps;
  int32_t overflows;
} gpumemd_loss_scale;

typedef struct {
  double growth_factor;
  double backoff_factor;
  int32_t growth_interval;
  int32_t hysteresis;
  double min_scale;
} gpumemd_loss_scale_options;

int gpumemd_loss_scale_update(const char* device, gpumemd_loss_scale* state,
                              const gpumemd_loss_scale_options* options,
                              void* stream);

// An address and a dtype for each of a gpumemd_multi_tensor's sizes.
typedef struct {
  void* const* data;
  const int32_t* dtypes;
} gpumemd_operands;

int gpumemd_multi_tensor_create(const char* device, const uint64_t* sizes,
                                uint64_t count, void* stream,
                                gpumemd_multi_tensor** list);
void gpumemd_multi_tensor_release(gpumemd_multi_tensor* list);
int gpumemd_multi_tensor_reduce(gpumemd_multi_tensor* list, int32_t measure,
                                const gpumemd_operands* x, double* total,
                                double* each, void* stream);
int gpumemd_multi_tensor_clip(gpumemd_multi_tensor* list, int32_t measure,
                              const double* total, double max_norm,
                              const gpumemd_operands* x, void* stream);
// `y` may be null.
int gpumemd_multi_tensor_axpby(gpumemd_multi_tensor* list, double a,
                               const gpumemd_operands* x, double b,
                               const gpumemd_operands* y,
                               const gpumemd_operands* out,
                               const float* divisor, float* overflow,
                               void* stream);

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // GPUMEMD_C_OPTIMIZERS_H_
