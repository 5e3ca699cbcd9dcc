// The tables that describe an optimizer step. Every pointer in them is to
// memory of the device that runs it.

#ifndef GPUMEMD_KERNELS_STEP_H_
#define GPUMEMD_KERNELS_STEP_H_

#include <cstdint>

#include "kernels/column.h"
#include "kernels/rules/rule.h"
#include "kernels/vote.h"

namespace gpumemd::kernels {

// Tensors are cut into tiles, the unit of scheduling and of logging.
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
  // If set, the scan copies the gradient here and the update reads it here.
  void* kept_gradient;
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

// All that Update needs to know of a step besides the gradient. It holds no
// pointer, so another process can finish the step from it.
struct TensorDecision {
  int64_t step_count;
  Coefficients coefficients;
  float gradient_norm;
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
  Gate gate;  // Stops the launches that write what a log's step keeps.
  Rule rule;
  bool logged;
  bool scan_sums;          // The scan fills norm_parts.
  bool scan_sums_by_tile;  // And tile_sums too.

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
  // Over the gradients: sums them as Step says, and copies those that have a
  // kept_gradient elsewhere.
  kScan,
  kTotal,       // norm_parts into `total`, which found_inf makes NaN.
  kLargest,     // The greatest second of tensor_sums into `total`.
  kSumTensors,  // tile_sums into tensor_sums.
  kDecide,      // Fills the decisions and the report.
  kLambNorms,   // Unless the step is logged, this moves the moments too.
  kAdapt,       // LAMB's step sizes, from tensor_sums.
};

// A tile's new values.
struct LogSlot {
  float weight[kTileElements];
  float first_moment[kTileElements];
  float second_moment[kTileElements];
};

// The log of one thread block or CPU thread. It fills the slot that the cursor
// does not name, points the cursor at it, and only then writes in place.
struct alignas(128) LogWriter {
  uint64_t cursor;  // 0 when idle; else see LogCursor.
  alignas(128) LogSlot slots[2];
};

inline constexpr uint32_t kLogWriters = 512;

GPUMEMD_PORTABLE uint64_t LogCursor(uint32_t owner, uint32_t tile,
                                    uint32_t slot) {
  return (uint64_t{owner} + 1) << 33 | uint64_t{tile} << 1 | slot;
}
GPUMEMD_PORTABLE bool CursorIsOf(uint64_t cursor, uint32_t owner) {
  return cursor >> 33 == uint64_t{owner} + 1;
}
GPUMEMD_PORTABLE uint32_t CursorTile(uint64_t cursor) {
  return static_cast<uint32_t>(cursor >> 1);
}
GPUMEMD_PORTABLE uint32_t CursorSlot(uint64_t cursor) { return cursor & 1; }

// Makes Update repairable. Steps that run one after another may share
// `writers`, each under its own `owner`.
struct RedoLog {
  LogWriter* writers;  // kLogWriters of them; null for no logging.
  uint8_t* done;       // Per tile: its new values are in place or in the log.
  uint32_t owner;
};

}  // namespace gpumemd::kernels

#endif  // GPUMEMD_KERNELS_STEP_H_
