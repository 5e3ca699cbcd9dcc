// The tables that describe an optimizer step. Every pointer in them is to
// memory of the device that runs it.

#ifndef GPUMEMD_KERNELS_STEP_H_
#define GPUMEMD_KERNELS_STEP_H_

#include <cstdint>

#include "kernels/column.h"
#include "kernels/rules/rule.h"

namespace gpumemd::kernels {

// Tensors are cut into tiles, the unit of scheduling.
inline constexpr uint32_t kTileElements = 2048;
// The squared norm is summed in this many parts at most, in a fixed order, so
// that it has the same bits on every run.
inline constexpr uint32_t kMaxNormParts = 1024;

// What stays the same from step to step.
struct TensorEntry {
  Column weight;
  Column master;
  Column first_moment;
  Column second_moment;
  // Bit i % 8 of byte i / 8 is set if element i is kept.
  uint8_t* mask;
  int64_t* step_count;
  float* gradient_norm;  // NovoGrad's.
  uint64_t size;
  uint32_t first_tile;
  uint32_t group;
  uint32_t replicas;  // Divides its squared norms.
  FloatType gradient_type;
  Master master_kind;
  bool aligned;  // Every column is, to four elements.
  bool plain;    // All is float32, with no master and no scales.
};

struct TensorInput {
  const void* gradient;  // Null leaves the tensor out of this step.
  bool masked;
};

// All that Update needs to know of a step besides the gradient.
struct TensorDecision {
  int64_t step_count;
  Coefficients coefficients;
  float gradient_norm;
  float unscale;  // The gradient is written back times this, unless it is 1.
  bool active;
  bool masked;
};

// The scan sums a gradient's squares and finds its largest magnitude. LAMB's
// first pass sums the squares of the weights and of their update.
struct TileSums {
  double first;
  double second;
};

struct Step {
  const TensorEntry* tensors;
  const uint32_t* tile_owners;  // The index of each tile's tensor.
  uint32_t tensor_count;
  uint32_t tile_count;
  Rule rule;
  bool scan_sums_by_tile;  // The scan fills tile_sums as well as norm_parts.

  const TensorInput* inputs;
  const Group* groups;
  double gradient_factor;
  double max_norm;             // 0 for neither norm nor clipping.
  const float* loss_scale;     // Optional.
  const float* found_inf;      // Optional; nonzero skips the step.
  const double* squared_norm;  // Optional; read in place of norm_parts.

  double* norm_parts;  // kMaxNormParts of scratch.
  double* total;
  TileSums* tile_sums;
  double* tensor_sums;        // Each tensor's first, then each one's second.
  uint32_t* ticket;           // Scratch; 0 between launches.
  TensorDecision* decisions;  // One per tensor.
  float* report;    // Optional: the norm before clipping, and 1 if skipped.
  float* overflow;  // Optional; set to 1 if skipped.
};

// The launches that lead up to an update, in their order.
enum class Pass : uint8_t {
  kScan,        // Over the gradients: their squares into norm_parts.
  kTotal,       // norm_parts into `total`, which found_inf makes NaN.
  kLargest,     // The greatest second of tensor_sums into `total`.
  kSumTensors,  // tile_sums into tensor_sums.
  kDecide,      // Fills the decisions and the report.
  kLambNorms,   // Moves LAMB's moments, and fills tile_sums.
  kAdapt,       // LAMB's step sizes, from tensor_sums.
};

}  // namespace gpumemd::kernels

#endif  // GPUMEMD_KERNELS_STEP_H_
