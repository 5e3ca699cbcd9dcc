#ifndef GPUMEMD_CLIENT_WORKER_OPTIMIZER_STEP_PLAN_H_
#define GPUMEMD_CLIENT_WORKER_OPTIMIZER_STEP_PLAN_H_

#include <cstdint>
#include <memory>
#include <memory_resource>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/worker/backend/backend.h"
#include "client/worker/optimizer/muon/muon_plan.h"
#include "client/worker/optimizer/step_tables.h"
#include "gpumemd/communicator.h"
#include "gpumemd/fused_optimizer.h"
#include "kernels/step.h"
#include "platform/step_heap.h"

namespace gpumemd {

// A StepInput, checked and copied.
struct CheckedStep {
  std::vector<kernels::Group> groups;
  std::vector<GroupOptions> options;  // Muon's `groups`, as given.
  // In the tables' order.
  std::pmr::vector<kernels::TensorInput> tensors{StepHeap()};
  std::vector<Communicator> mesh;
  StepInput scalars;  // Its spans are empty.
};

// One optimizer's tables on its device, and the launches that use them.
class StepPlan {
 public:
  static absl::StatusOr<StepPlan> Create(Device device, Rule rule,
                                         std::span<const Parameter> parameters,
                                         const MuonOptions& muon,
                                         Stream stream);

  std::span<const Parameter> parameters() const { return parameters_; }
  const std::optional<muon::MuonPlan>& muon() const { return muon_; }

  // Leaves out the groups if only a norm is wanted.
  absl::StatusOr<CheckedStep> Check(const StepInput& input,
                                    bool for_norm = false) const;

  absl::Status SquaredNorm(CheckedStep& step, double* result, Stream stream);
  absl::Status Step(CheckedStep& step, Stream stream);
  absl::Status SetMask(size_t index, const uint8_t* mask, Stream stream);

 private:
  StepPlan() = default;

  // Puts the entries in the order that Muon needs.
  void Reorder(std::span<const uint32_t> order);
  absl::StatusOr<char*> ScratchFor(const CheckedStep& step, Stream stream);
  absl::Status Upload(const CheckedStep& step, Stream stream);
  // Takes the norms, and settles what the update will do to each tensor.
  absl::Status Decide(CheckedStep& step, Stream stream);
  absl::Status Run(kernels::Pass pass, Stream stream) const;
  absl::Status Total(CheckedStep& step, double* result, Stream stream) const;
  absl::Status SumTensors(CheckedStep& step, Stream stream) const;

  std::unique_ptr<Backend> backend_;
  Rule rule_ = Rule::kAdam;
  std::vector<Parameter> parameters_;
  std::vector<kernels::TensorEntry> entries_;
  std::vector<uint32_t>
      places_;             // Each parameter's, in entries_ and the tables.
  kernels::AnyPass pass_;  // For all tensors but Muon's matrices.
  std::optional<muon::MuonPlan> muon_;
  Scratch own_scratch_;
  uint64_t group_count_ = 0;
  StepTables tables_;  // Uploads hold the inputs, then the groups.
};

}  // namespace gpumemd

#endif  // GPUMEMD_CLIENT_WORKER_OPTIMIZER_STEP_PLAN_H_
