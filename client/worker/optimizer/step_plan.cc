#include "client/worker/optimizer/step_plan.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>
#include <variant>

#include "absl/strings/str_format.h"
#include "client/worker/optimizer/describe.h"
#include "platform/status_macros.h"

namespace gpumemd {
namespace {

using kernels::Pass;

absl::Status Combine(std::span<Communicator> mesh, double* values,
                     uint64_t count, ReduceOp op, Stream stream) {
  for (Communicator& group : mesh) {
    RETURN_IF_ERROR(
        group.AllReduce(values, values, count, DType::kFloat64, op, stream));
  }
  return absl::OkStatus();
}

// Neighbouring keys must not give related draws. This is fixed for good, since
// a restarted job must round as the first did.
uint32_t MixKey(uint64_t key) {
  const uint64_t bits = (key + 1) * 0x9e3779b97f4a7c15U;
  return static_cast<uint32_t>((bits ^ (bits >> 32)) * 0xd6e8feb86659fd93U >>
                               32);
}

// A gradient that two parameters share would be unscaled twice.
absl::Status RequireOwnGradients(
    const CheckedStep& step, std::span<const kernels::TensorEntry> entries) {
  if (std::ranges::none_of(step.groups, &kernels::Group::unscale_gradients)) {
    return absl::OkStatus();
  }
  std::vector<std::pair<uintptr_t, uint64_t>> spans;
  for (size_t i = 0; i < entries.size(); ++i) {
    if (step.tensors[i].gradient == nullptr || entries[i].size == 0) continue;
    spans.emplace_back(
        reinterpret_cast<uintptr_t>(step.tensors[i].gradient),
        entries[i].size * kernels::SizeOf(entries[i].gradient_type));
  }
  std::ranges::sort(spans);
  const auto overlap = [](const auto& a, const auto& b) {
    return a.first + a.second > b.first;
  };
  if (std::ranges::adjacent_find(spans, overlap) == spans.end()) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      "two parameters have their gradients in the same memory, which a loss "
      "scale would divide twice; give one of them a copy");
}

}  // namespace

absl::StatusOr<StepPlan> StepPlan::Create(Device device, Rule rule,
                                          std::span<const Parameter> parameters,
                                          const MuonOptions& muon,
                                          Stream stream) {
  RETURN_IF_ERROR(CheckRule(rule));
  StepPlan plan;
  ASSIGN_OR_RETURN(plan.backend_, Backend::Create(device));
  plan.rule_ = rule;
  plan.parameters_.assign(parameters.begin(), parameters.end());
  for (const Parameter& parameter : parameters) {
    absl::StatusOr<kernels::TensorEntry> entry = Describe(rule, parameter);
    if (!entry.ok()) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "parameter %d %s", plan.entries_.size(), entry.status().message()));
    }
    entry->key = MixKey(parameter.key.value_or(plan.entries_.size()));
    plan.entries_.push_back(*entry);
    plan.group_count_ =
        std::max(plan.group_count_, uint64_t{parameter.group} + 1);
  }
  plan.places_.resize(parameters.size());
  std::iota(plan.places_.begin(), plan.places_.end(), 0);
  if (rule == Rule::kMuon) {
    ASSIGN_OR_RETURN(plan.muon_, muon::MuonPlan::Create(device, parameters,
                                                        muon, plan.entries_));
    plan.Reorder(plan.muon_->order());
  }
  const uint64_t input_bytes = parameters.size() * sizeof(kernels::TensorInput);
  ASSIGN_OR_RETURN(plan.tables_,
                   StepTables::Create(
                       *plan.backend_, plan.entries_,
                       input_bytes + plan.group_count_ * sizeof(kernels::Group),
                       rule == Rule::kLamb || rule == Rule::kNovoGrad, stream));
  kernels::Step& step = plan.tables_.step;
  step.rule = static_cast<kernels::Rule>(rule);
  kernels::WithRule(step.rule, [&](auto pass) { plan.pass_ = pass; });
  for (const kernels::TensorEntry& entry : plan.entries_) {
    if (entry.largest_moment.data != nullptr) plan.pass_ = kernels::AmsGrad{};
    step.compact |= HasCompactColumn(entry);
  }
  if (step.compact && std::holds_alternative<kernels::AmsGrad>(plan.pass_)) {
    return absl::InvalidArgumentError(
        "AMSGrad's maximum would grow with the rounding errors of compact "
        "state; use one or the other");
  }
  step.range = RangeOf(
      plan.entries_, 0,
      step.tensor_count - (plan.muon_ ? plan.muon_->matrix_count() : 0));
  step.inputs = reinterpret_cast<kernels::TensorInput*>(plan.tables_.upload);
  step.groups =
      reinterpret_cast<kernels::Group*>(plan.tables_.upload + input_bytes);
  return plan;
}

void StepPlan::Reorder(std::span<const uint32_t> order) {
  const std::vector<kernels::TensorEntry> given = entries_;
  for (uint32_t place = 0; place < order.size(); ++place) {
    entries_[place] = given[order[place]];
    places_[order[place]] = place;
  }
}

absl::StatusOr<CheckedStep> StepPlan::Check(const StepInput& input,
                                            bool for_norm) const {
  const uint64_t groups = for_norm ? 0 : group_count_;
  if (input.groups.size() < groups) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the step has options for %d groups; give them for all %d",
        input.groups.size(), groups));
  }
  const bool own_gradients = input.gradients.empty();
  if (!own_gradients && input.gradients.size() != parameters_.size()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the step has %d gradients for %d parameters; give null for a missing "
        "one",
        input.gradients.size(), parameters_.size()));
  }
  if (input.max_grad_norm != INFINITY) {
    RETURN_IF_ERROR(CheckRange("max_grad_norm", input.max_grad_norm, INFINITY));
  }
  RETURN_IF_ERROR(
      CheckRange("gradient_factor", input.gradient_factor, INFINITY));
  if (reinterpret_cast<uintptr_t>(input.scratch) % 64 != 0) {
    return absl::InvalidArgumentError("align the scratch memory to 64 bytes");
  }

  CheckedStep step = {.scalars = input};
  step.scalars.groups = {};
  step.scalars.gradients = {};
  step.scalars.mesh = {};
  for (const Communicator* group : input.mesh) {
    if (group == nullptr) {
      return absl::InvalidArgumentError("a communicator of the mesh is null");
    }
    if (group->size() > 1) step.mesh.push_back(*group);
  }
  for (const GroupOptions& options : input.groups.first(groups)) {
    ASSIGN_OR_RETURN(step.groups.emplace_back(), Describe(rule_, options));
    if (muon_.has_value()) step.options.push_back(options);
  }
  step.tensors.resize(parameters_.size());
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const Parameter& parameter = parameters_[i];
    const void* gradient =
        own_gradients ? parameter.gradient : input.gradients[i];
    step.tensors[places_[i]] = {gradient, parameter.masked};
    if (rule_ == Rule::kSgd && !for_norm && gradient != nullptr &&
        parameter.size != 0 && parameter.first_moment.data == nullptr &&
        step.groups[parameter.group].beta1 != 0) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "parameter %d has no first_moment to hold its momentum; give it one, "
          "or set the momentum to 0",
          i));
    }
  }
  if (!for_norm) RETURN_IF_ERROR(RequireOwnGradients(step, entries_));
  return step;
}

absl::Status StepPlan::Upload(const CheckedStep& step, Stream stream) {
  kernels::Step& launch = tables_.step;
  launch.gradient_factor = step.scalars.gradient_factor;
  launch.max_norm = step.scalars.max_grad_norm;
  launch.loss_scale = step.scalars.loss_scale;
  launch.found_inf = step.scalars.found_inf;
  launch.squared_norm = step.scalars.squared_norm;
  launch.report = step.scalars.report;
  launch.overflow = step.scalars.overflow;
  return backend_->Upload(tables_.upload,
                          {AsBytes<kernels::TensorInput>(step.tensors),
                           AsBytes<kernels::Group>(step.groups)},
                          stream);
}

absl::Status StepPlan::Run(Pass pass, Stream stream) const {
  return backend_->kernels().Run(pass, tables_.step, stream);
}

absl::Status StepPlan::Total(CheckedStep& step, double* result,
                             Stream stream) const {
  kernels::Step launch = tables_.step;
  launch.total = result;
  RETURN_IF_ERROR(backend_->kernels().Run(Pass::kTotal, launch, stream));
  return Combine(step.mesh, result, 1, ReduceOp::kSum, stream);
}

absl::Status StepPlan::SumTensors(CheckedStep& step, Stream stream) const {
  RETURN_IF_ERROR(Run(Pass::kSumTensors, stream));
  double* sums = tables_.step.tensor_sums;
  const uint64_t count = entries_.size();
  if (rule_ == Rule::kLamb) {
    return Combine(step.mesh, sums, 2 * count, ReduceOp::kSum, stream);
  }
  RETURN_IF_ERROR(Combine(step.mesh, sums, count, ReduceOp::kSum, stream));
  if (std::ranges::none_of(step.groups, &kernels::Group::max_norm)) {
    return absl::OkStatus();
  }
  return Combine(step.mesh, sums + count, count, ReduceOp::kMax, stream);
}

absl::Status StepPlan::SquaredNorm(CheckedStep& step, double* result,
                                   Stream stream) {
  RETURN_IF_ERROR(Upload(step, stream));
  tables_.step.scan_sums_by_tile = false;
  RETURN_IF_ERROR(Run(Pass::kScan, stream));
  return Total(step, result, stream);
}

absl::Status StepPlan::Decide(CheckedStep& step, Stream stream) {
  RETURN_IF_ERROR(Upload(step, stream));
  kernels::Step& launch = tables_.step;
  const bool needs_norm = launch.max_norm > 0 && launch.squared_norm == nullptr;
  launch.scan_sums_by_tile = rule_ == Rule::kNovoGrad;
  if (needs_norm || launch.scan_sums_by_tile) {
    RETURN_IF_ERROR(Run(Pass::kScan, stream));
  }
  if (needs_norm && !step.mesh.empty()) {
    RETURN_IF_ERROR(Total(step, launch.total, stream));
    launch.squared_norm = launch.total;
  }
  if (rule_ == Rule::kNovoGrad) RETURN_IF_ERROR(SumTensors(step, stream));
  RETURN_IF_ERROR(Run(Pass::kDecide, stream));
  if (rule_ != Rule::kLamb) return absl::OkStatus();
  RETURN_IF_ERROR(
      backend_->kernels().Update(kernels::LambNorms{}, launch, stream));
  RETURN_IF_ERROR(SumTensors(step, stream));
  return Run(Pass::kAdapt, stream);
}

absl::StatusOr<char*> StepPlan::ScratchFor(const CheckedStep& step,
                                           Stream stream) {
  const uint64_t bytes = muon_.has_value() ? muon_->scratch_bytes() : 0;
  if (step.scalars.scratch != nullptr || bytes == 0) {
    return static_cast<char*>(step.scalars.scratch);
  }
  if (own_scratch_ != nullptr) return own_scratch_.get();
  ASSIGN_OR_RETURN(const bool capturing, backend_->Capturing(stream));
  if (capturing) {
    return absl::FailedPreconditionError(
        "Muon cannot allocate its scratch memory inside a CUDA graph; take one "
        "step before you capture, or set StepInput::scratch");
  }
  ASSIGN_OR_RETURN(own_scratch_, backend_->Allocate(bytes));
  return own_scratch_.get();
}

absl::Status StepPlan::Step(CheckedStep& step, Stream stream) {
  ASSIGN_OR_RETURN(char* scratch, ScratchFor(step, stream));
  RETURN_IF_ERROR(Decide(step, stream));
  if (tables_.step.range.end_tensor > 0) {
    RETURN_IF_ERROR(backend_->kernels().Update(pass_, tables_.step, stream));
  }
  if (!muon_.has_value()) return absl::OkStatus();
  return muon_->Run({*backend_, tables_.step, entries_, step.tensors,
                     step.options, scratch, stream});
}

absl::Status StepPlan::SetMask(size_t index, const uint8_t* mask,
                               Stream stream) {
  if (index >= parameters_.size()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("cannot mask parameter %d: the optimizer has %d", index,
                        parameters_.size()));
  }
  if (mask != nullptr) {
    if (parameters_[index].mask == nullptr) {
      return absl::FailedPreconditionError(absl::StrFormat(
          "parameter %d has no room for a mask; set Parameter::mask", index));
    }
    RETURN_IF_ERROR(
        backend_->kernels().SetMask(entries_[places_[index]], mask, stream));
  }
  parameters_[index].masked = mask != nullptr;
  return absl::OkStatus();
}

}  // namespace gpumemd
