#ifndef GPUMEMD_CLIENT_WORKER_OPTIMIZER_FUSED_ADAM_IMPL_H_
#define GPUMEMD_CLIENT_WORKER_OPTIMIZER_FUSED_ADAM_IMPL_H_

#include <cstdint>
#include <map>
#include <optional>
#include <utility>

#include "client/worker/optimizer/step_plan.h"
#include "gpumemd/fused_adam.h"
#include "gpumemd/pool.h"

namespace gpumemd {

// What a commit is to do for one optimizer: the step, then the pruning.
struct StagedWork {
  std::optional<CheckedStep> step;
  std::map<size_t, uint64_t> prune_strides;  // By parameter.

  bool empty() const { return !step && prune_strides.empty(); }
};

class FusedAdam::Impl {
 public:
  enum class Mode { kImmediate, kStaged, kRunEnded };

  explicit Impl(StepPlan plan) : plan(std::move(plan)) {}

  std::optional<Pool> pool;  // Keeps a run's memory mapped.
  StepPlan plan;
  Mode mode = Mode::kImmediate;
  StagedWork staged;
};

}  // namespace gpumemd

#endif  // GPUMEMD_CLIENT_WORKER_OPTIMIZER_FUSED_ADAM_IMPL_H_
