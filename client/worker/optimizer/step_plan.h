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
#include "client/worker/optimizer/step_tables.h"
#include "gpumemd/communicator.h"
#include "gpumemd/fused_optimizer.h"
#include "kernels/step.h"

namespace gpumemd {

// The durable memory through which another process can finish a step.
struct StepJournal {
  kernels::TensorDecision* decisions;
  kernels::RedoLog log;
};

// A StepInput, checked and copied.
struct CheckedStep {
  std::vector<kernels::Group> groups;
  std::vector<kernels::TensorInput> tensors;
  std::vector<Communicator> mesh;
  StepInput scalars;  // Its spans are empty.
};

// One optimizer's tables on its device, and the launches that use them.
class StepPlan {
 public:
  // With a journal, updates are logged, and read their gradients from
  // Parameter::gradient, to which any others are first copied.
  static absl::StatusOr<StepPlan> Create(
      std::unique_ptr<Backend> backend, Rule rule,
      std::span<const Parameter> parameters,
      const std::optional<StepJournal>& journal, Stream stream);

  std::span<const Parameter> parameters() const { return parameters_; }
  void set_masked(size_t index, bool masked) {
    parameters_[index].masked = masked;
  }

  // Only with a journal.
  void set_gate(kernels::Gate gate) { tables_.step.gate = gate; }

  // Leaves out the groups if only a norm is wanted.
  absl::StatusOr<CheckedStep> Check(const StepInput& input,
                                    bool for_norm = false) const;
  absl::Status CheckMask(size_t index, const uint8_t* mask) const;

  absl::Status SquaredNorm(CheckedStep& step, double* result, Stream stream);
  // Takes the norms and settles what Update, which must follow, will do. With
  // a journal it changes no state.
  absl::Status Decide(CheckedStep& step, Stream stream);
  absl::Status Update(Stream stream) const;
  // After a kill inside Update: call this, then Update again.
  absl::Status Replay(Stream stream) const;
  // May be killed and repeated.
  absl::Status SetMask(size_t index, const uint8_t* mask, Stream stream);

 private:
  StepPlan() = default;

  absl::Status Upload(const CheckedStep& step, Stream stream);
  bool CopiesGradients(const CheckedStep& step) const;
  absl::Status Run(kernels::Pass pass, Stream stream) const;
  absl::Status Total(CheckedStep& step, double* result, Stream stream) const;
  absl::Status SumTensors(CheckedStep& step, Stream stream) const;

  std::unique_ptr<Backend> backend_;
  Rule rule_ = Rule::kAdam;
  std::vector<Parameter> parameters_;
  std::vector<kernels::TensorEntry> entries_;
  uint64_t group_count_ = 0;
  StepTables tables_;  // Uploads hold the inputs, then the groups.
  kernels::RedoLog log_ = {};
};

}  // namespace gpumemd

#endif  // GPUMEMD_CLIENT_WORKER_OPTIMIZER_STEP_PLAN_H_
