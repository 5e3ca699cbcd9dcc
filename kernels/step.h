// The tables that describe an optimizer step. Every pointer in them is to
// memory of the device that runs it.

#ifndef GPUMEMD_KERNELS_STEP_H_
#define GPUMEMD_KERNELS_STEP_H_

#include <cstdint>

#include "kernels/adam.h"
#include "kernels/float_type.h"

namespace gpumemd::kernels {

// Tensors are cut into tiles, the unit of scheduling and of logging.
inline constexpr uint32_t kTileElements = 2048;
// The squared norm is summed in this many parts at most, in a fixed order, so
// that it has the same bits on every run.
inline constexpr uint32_t kMaxNormParts = 1024;

// What stays the same from step to step.
struct TensorEntry {
  void* weight;
  // If set, Scan copies the gradient here and Update reads it here.
  void* kept_gradient;
  float* first_moment;
  float* second_moment;
  // Bit i % 8 of byte i / 8 is set if element i is kept.
  uint8_t* mask;
  int64_t* step_count;
  uint64_t size;
  uint32_t first_tile;
  uint32_t group;
  FloatType type;
};

struct TensorInput {
  const void* gradient;  // Null leaves the tensor out of this step.
  bool masked;
};

// All that Update needs to know of a step besides the gradient. It holds no
// pointer, so another process can finish the step from it.
struct TensorDecision {
  int64_t step_count;
  Adam::Coefficients coefficients;
  bool active;
  bool masked;
};

struct Step {
  const TensorEntry* tensors;
  const uint32_t* tile_owners;  // The index of each tile's tensor.
  uint32_t tensor_count;
  uint32_t tile_count;

  const TensorInput* inputs;
  const Adam::Group* groups;
  double gradient_factor;
  double max_norm;          // 0 for neither norm nor clipping.
  const float* loss_scale;  // Optional.
  const float* found_inf;   // Optional; nonzero skips the step.

  double* norm_parts;         // kMaxNormParts of scratch.
  uint32_t* ticket;           // Scratch; 0 between launches.
  TensorDecision* decisions;  // One per tensor.
  float* report;  // Optional: the norm before clipping, and 1 if skipped.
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
