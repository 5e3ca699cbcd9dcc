// A rank's state, described in a way that does not depend on the number of
// ranks.

#ifndef GPUMEMD_CLIENT_WORKER_RESUME_SLICES_H_
#define GPUMEMD_CLIENT_WORKER_RESUME_SLICES_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "client/worker/resume/layout.h"
#include "gpumemd/run.h"

namespace gpumemd {

// Memory of the pool that is a range of a named whole tensor.
struct Slice {
  enum class Kind {
    kReplicated,  // All of it, and the same wherever it is listed.
    kShard,       // The ranks' ranges cover it, and may repeat.
    kPerRank,     // Each rank has one of its own.
  };

  // Named as the pool's tensors are, but for "step_counts/WEIGHT" and
  // "gradient_norms/WEIGHT", which are scalars.
  TensorSpec whole;
  uint64_t start = 0;  // In elements, in the whole's memory order.
  uint64_t count = 0;
  void* data = nullptr;
  Kind kind = Kind::kReplicated;
  // A mask: `data` has `count` bits, lowest first, and the whole is of bools.
  bool bits = false;
  float* scales = nullptr;  // As StateArray::scales.
  // Whose state it is, for all but weights and buffers.
  size_t optimizer = 0;
  size_t parameter = 0;
};

// All that is not empty, masks that are not in force too. Of a weight that is
// trained in fragments it lists only those. With `slot`, the buffers are that
// slot's shadows.
std::vector<Slice> SlicesOf(const RunSpec& spec, const RunLayout& layout,
                            std::optional<size_t> slot = std::nullopt);
// The same for a job that has no pool yet. Its pointers lead nowhere.
std::vector<Slice> SlicesOf(const RunSpec& spec);

}  // namespace gpumemd

#endif  // GPUMEMD_CLIENT_WORKER_RESUME_SLICES_H_
