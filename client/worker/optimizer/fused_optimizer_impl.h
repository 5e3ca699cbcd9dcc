#ifndef GPUMEMD_CLIENT_WORKER_OPTIMIZER_FUSED_OPTIMIZER_IMPL_H_
#define GPUMEMD_CLIENT_WORKER_OPTIMIZER_FUSED_OPTIMIZER_IMPL_H_

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <utility>

#include "client/worker/optimizer/step_plan.h"
#include "gpumemd/fused_optimizer.h"
#include "gpumemd/pool.h"

namespace gpumemd {

// What a commit is to do for one optimizer: the step, then the masks.
struct StagedWork {
  std::optional<CheckedStep> step;
  std::map<size_t, const uint8_t*> masks;  // By parameter; null for dense.

  bool empty() const { return !step && masks.empty(); }
};

class FusedOptimizer::Impl {
 public:
  enum class Mode { kImmediate, kStaged, kRunEnded };

  explicit Impl(StepPlan plan) : plan(std::move(plan)) {}

  std::optional<Pool> pool;  // Keeps a run's memory mapped.
  StepPlan plan;
  Mode mode = Mode::kImmediate;
  StagedWork staged;
  bool begun = false;  // Its run has committed, in this process or another.
  // Optional, for one that updates a shard. The first makes the stream wait
  // for what the second has started.
  std::function<absl::Status(Stream)> before_commit;
  std::function<absl::Status(Stream)> after_commit;
  // Set while it is in a run of several ranks: Election::GateAfterCollective.
  std::function<absl::StatusOr<kernels::Gate>(Stream)> gate_after_collective;
};

}  // namespace gpumemd

#endif  // GPUMEMD_CLIENT_WORKER_OPTIMIZER_FUSED_OPTIMIZER_IMPL_H_
