// 2:4 sparsity. Part of gpumemd.h.

#ifndef GPUMEMD_C_SPARSITY_H_
#define GPUMEMD_C_SPARSITY_H_

#include <stdint.h>

#include "gpumemd/c/base.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct gpumemd_sparse_linear gpumemd_sparse_linear;

typedef struct {
  const void* data;
  int32_t dtype;
  uint64_t size;
  uint64_t channel_stride;
  uint64_t row_stride;
} gpumemd_sparse_weight;

typedef struct {
  void* data;
  int64_t dtype;
  uint64_t size;
  const uint8_t* mask;
} gpumemd_masked_tensor;

// Returns 0 to cancel.
typedef int (*gpumemd_progress_callback)(double done, void* context);

typedef struct {
  uint64_t seed;
  double effort;
  double seconds;  // Negative for no budget.
  gpumemd_progress_callback progress;
  void* progress_context;
} gpumemd_search_options;

typedef struct {
  double kept_before;
  double kept_after;
  double bound;
} gpumemd_search_result;

int gpumemd_sparse_compute_mask(const char* device,
                                const gpumemd_sparse_weight* weight,
                                int32_t pattern, uint8_t* mask, uint32_t* fault,
                                void* stream);
// `kept` has a byte for each element.
int gpumemd_sparse_pack_mask(const char* device, const void* kept,
                             uint64_t size, uint8_t* mask, void* stream);
int gpumemd_sparse_unpack_mask(const char* device, const uint8_t* mask,
                               uint64_t size, void* kept, void* stream);
int gpumemd_sparse_apply_masks(const char* device,
                               const gpumemd_masked_tensor* tensors,
                               uint64_t count, void* stream);

// `order` has room for `columns`.
int gpumemd_sparse_search(const char* device, const float* matrix,
                          uint64_t rows, uint64_t columns,
                          const gpumemd_search_options* options, int64_t* order,
                          gpumemd_search_result* result, void* stream);

int gpumemd_sparse_compress(const char* device, const void* dense,
                            int32_t dtype, uint64_t size, void* values,
                            uint8_t* metadata, uint32_t* fault, void* stream);
int gpumemd_sparse_decompress(const char* device, const void* values,
                              const uint8_t* metadata, int32_t dtype,
                              uint64_t size, void* dense, uint32_t* fault,
                              void* stream);
int gpumemd_sparse_quantize(const char* device, const void* values,
                            int32_t dtype, uint64_t rows, uint64_t columns,
                            int8_t* quantized, float* scales, uint32_t* fault,
                            void* stream);
int gpumemd_sparse_dequantize(const char* device, const int8_t* quantized,
                              const float* scales, uint64_t rows,
                              uint64_t columns, int32_t dtype, void* values,
                              void* stream);

int gpumemd_sparse_linear_create(const char* device, const void* weight,
                                 const void* bias, int32_t dtype,
                                 uint64_t outputs, uint64_t inputs,
                                 void* stream, gpumemd_sparse_linear** linear);
void gpumemd_sparse_linear_release(gpumemd_sparse_linear* linear);
int gpumemd_sparse_linear_tune(gpumemd_sparse_linear* linear, const void* input,
                               void* output, uint64_t rows, int32_t* algorithm,
                               double* seconds, void* stream);
int gpumemd_sparse_linear_forward(gpumemd_sparse_linear* linear,
                                  const void* input, void* output,
                                  uint64_t rows, int32_t algorithm,
                                  void* stream);

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // GPUMEMD_C_SPARSITY_H_
