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

// What a tensor's columns hold. The GPU has faster code for the common forms.
enum class Form : uint8_t {
  kPlain,            // All is float32, with no master.
  kCompactBFloat16,  // As kCompact, with bfloat16 weights, gradients and a
                     // master, all aligned to eight elements.
  kCompact,          // The moments are compact, and any master is too.
  kUnscaled,         // Any other that has no scaled column of 16 bits.
  kAny,
};

// What stays the same from step to step.
struct TensorEntry {
  Column weight;
  Column master;
  Column first_moment;
  Column second_moment;
  Column largest_moment;  // AMSGrad's.
  // Bit i % 8 of byte i / 8 is set if element i is kept.
  uint8_t* mask;
  int64_t* step_count;
  float* gradient_norm;  // NovoGrad's.
  uint64_t size;
  uint64_t workspace_start;  // Muon's: its first element in Step::workspace.
  MatrixShape matrix;
  uint32_t key;  // See Dice.
  uint32_t first_tile;
  uint32_t group;
  uint32_t replicas;  // Divides its squared norms.
  FloatType gradient_type;
  Master master_kind;
  bool aligned;  // Every column is, to four elements.
  Form form;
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

// Consecutive tensors, and their tiles.
struct Range {
  uint32_t first_tensor;
  uint32_t end_tensor;
  uint32_t first_tile;
  uint32_t end_tile;
};

struct Step {
  const TensorEntry* tensors;
  const uint32_t* tile_owners;  // The index of each tile's tensor.
  uint32_t tensor_count;
  uint32_t tile_count;
  Rule rule;
  bool scan_sums_by_tile;  // The scan fills tile_sums as well as norm_parts.
  bool compact;            // Some tensor has a compact column.
  Range range;             // What Kernels::Update covers.
  Column workspace;        // Muon's matrices. Optional where they are written.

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
  kAdapt,       // LAMB's step sizes, from tensor_sums.
};

}  // namespace gpumemd::kernels

#endif  // GPUMEMD_KERNELS_STEP_H_
