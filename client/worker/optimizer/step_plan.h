#ifndef GPUMEMD_CLIENT_WORKER_OPTIMIZER_STEP_PLAN_H_
#define GPUMEMD_CLIENT_WORKER_OPTIMIZER_STEP_PLAN_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/worker/backend/backend.h"
#include "gpumemd/fused_adam.h"
#include "kernels/step.h"

namespace gpumemd {

// The durable memory through which another process can finish a step.
struct StepJournal {
  kernels::TensorDecision* decisions;
  kernels::RedoLog log;
};

// A StepInput, checked and copied.
struct CheckedStep {
  std::vector<kernels::Adam::Group> groups;
  std::vector<kernels::TensorInput> tensors;
  StepInput scalars;  // Its spans are empty.
};

// Empty for a dtype that cannot be trained.
std::optional<kernels::FloatType> FloatTypeOf(DType dtype);
uint64_t TilesOf(uint64_t elements);

// One optimizer's tables on its device, and the launches that use them.
class StepPlan {
 public:
  // With a journal, updates are logged, and read their gradients from
  // Parameter::gradient, to which any others are first copied.
  static absl::StatusOr<StepPlan> Create(
      std::unique_ptr<Backend> backend, std::span<const Parameter> parameters,
      const std::optional<StepJournal>& journal, Stream stream);

  std::span<const Parameter> parameters() const { return parameters_; }
  void set_masked(size_t index, bool masked) {
    parameters_[index].masked = masked;
  }

  absl::StatusOr<CheckedStep> Check(const StepInput& input) const;
  absl::Status CheckPrune(size_t index, uint64_t stride) const;

  // Takes the gradients' norm and settles what Update will do. It changes no
  // weight, moment or count.
  absl::Status Decide(const CheckedStep& step, Stream stream);
  absl::Status Update(Stream stream) const;
  // After a kill inside Update: call this, then Update again.
  absl::Status Replay(Stream stream) const;
  absl::Status Prune(size_t index, uint64_t stride, Stream stream);

 private:
  StepPlan() = default;

  absl::Status UploadTables(const std::optional<StepJournal>& journal,
                            Stream stream);

  std::unique_ptr<Backend> backend_;
  std::vector<Parameter> parameters_;
  std::vector<kernels::TensorEntry> entries_;
  uint64_t group_count_ = 0;
  Scratch scratch_;
  char* upload_ = nullptr;  // Where step_.inputs, then step_.groups, lie.
  kernels::Step step_ = {};
  kernels::RedoLog log_ = {};
};

}  // namespace gpumemd

#endif  // GPUMEMD_CLIENT_WORKER_OPTIMIZER_STEP_PLAN_H_
