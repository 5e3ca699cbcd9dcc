#include "client/worker/optimizer/step_plan.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "absl/strings/str_format.h"
#include "platform/status_macros.h"

namespace gpumemd {
namespace {

// 2^42 elements. The ticket counter needs the room above it.
constexpr uint64_t kMaxTiles = uint64_t{1} << 31;
constexpr uint32_t kMaxGroups = 1 << 20;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

absl::Status CheckParameter(const Parameter& parameter, size_t index) {
  const auto refuse = [index](const char* why) {
    return absl::InvalidArgumentError(
        absl::StrFormat("parameter %d %s", index, why));
  };
  if (!FloatTypeOf(parameter.dtype)) {
    return refuse("must be float32, float16 or bfloat16");
  }
  if (parameter.group >= kMaxGroups) return refuse("needs a group below 2^20");
  if (parameter.step_count == nullptr) return refuse("needs a step_count");
  if (parameter.size == 0) return absl::OkStatus();
  if (parameter.weight == nullptr || parameter.exp_avg == nullptr ||
      parameter.exp_avg_sq == nullptr) {
    return refuse("needs a weight, an exp_avg and an exp_avg_sq");
  }
  if (parameter.masked && parameter.mask == nullptr) {
    return refuse("is marked masked, so it needs a mask");
  }
  return absl::OkStatus();
}

absl::Status CheckRange(const char* name, double value, double limit) {
  if (value >= 0 && value < limit) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat(
      "%s is %g; it must be at least 0 and below %g", name, value, limit));
}

absl::Status CheckOptions(const AdamOptions& options) {
  RETURN_IF_ERROR(
      CheckRange("the learning rate", options.learning_rate, kInfinity));
  RETURN_IF_ERROR(CheckRange("beta1", options.beta1, 1));
  RETURN_IF_ERROR(CheckRange("beta2", options.beta2, 1));
  RETURN_IF_ERROR(CheckRange("epsilon", options.epsilon, kInfinity));
  return CheckRange("the weight decay", options.weight_decay, kInfinity);
}

}  // namespace

std::optional<kernels::FloatType> FloatTypeOf(DType dtype) {
  if (dtype == DType::kFloat32) return kernels::FloatType::kFloat32;
  if (dtype == DType::kFloat16) return kernels::FloatType::kFloat16;
  if (dtype == DType::kBFloat16) return kernels::FloatType::kBFloat16;
  return std::nullopt;
}

uint64_t TilesOf(uint64_t elements) {
  return elements / kernels::kTileElements +
         (elements % kernels::kTileElements != 0 ? 1 : 0);
}

absl::StatusOr<StepPlan> StepPlan::Create(
    std::unique_ptr<Backend> backend, std::span<const Parameter> parameters,
    const std::optional<StepJournal>& journal, Stream stream) {
  StepPlan plan;
  plan.backend_ = std::move(backend);
  plan.parameters_.assign(parameters.begin(), parameters.end());
  uint64_t tiles = 0;
  for (const Parameter& parameter : parameters) {
    RETURN_IF_ERROR(CheckParameter(parameter, plan.entries_.size()));
    plan.entries_.push_back({
        .weight = parameter.weight,
        .kept_gradient = journal ? parameter.gradient : nullptr,
        .first_moment = parameter.exp_avg,
        .second_moment = parameter.exp_avg_sq,
        .mask = parameter.mask,
        .step_count = parameter.step_count,
        .size = parameter.size,
        .first_tile = static_cast<uint32_t>(tiles),
        .group = parameter.group,
        .type = *FloatTypeOf(parameter.dtype),
    });
    plan.group_count_ =
        std::max(plan.group_count_, uint64_t{parameter.group} + 1);
    tiles += TilesOf(parameter.size);
    if (tiles > kMaxTiles) {
      return absl::InvalidArgumentError(
          "one optimizer takes at most 2^42 elements; check the sizes");
    }
  }
  plan.step_.tensor_count = static_cast<uint32_t>(parameters.size());
  plan.step_.tile_count = static_cast<uint32_t>(tiles);
  RETURN_IF_ERROR(plan.UploadTables(journal, stream));
  return plan;
}

absl::Status StepPlan::UploadTables(const std::optional<StepJournal>& journal,
                                    Stream stream) {
  std::vector<uint32_t> owners;
  owners.reserve(step_.tile_count);
  for (uint32_t i = 0; i < step_.tensor_count; ++i) {
    owners.insert(owners.end(), TilesOf(entries_[i].size), i);
  }

  uint64_t bytes = 0;
  const auto place = [&bytes](uint64_t size) {
    return std::exchange(bytes, bytes + (size + 255) / 256 * 256);
  };
  const uint64_t count = entries_.size();
  const uint64_t input_bytes = count * sizeof(kernels::TensorInput);
  const uint64_t ticket = place(sizeof(uint32_t));
  const uint64_t tensors = place(count * sizeof(kernels::TensorEntry));
  const uint64_t tile_owners = place(owners.size() * sizeof(uint32_t));
  const uint64_t inputs =
      place(input_bytes + group_count_ * sizeof(kernels::Adam::Group));
  const uint64_t parts = place(kernels::kMaxNormParts * sizeof(double));
  const uint64_t decisions = place(count * sizeof(kernels::TensorDecision));
  ASSIGN_OR_RETURN(scratch_, backend_->Allocate(bytes));

  char* base = scratch_.get();
  upload_ = base + inputs;
  step_.ticket = reinterpret_cast<uint32_t*>(base + ticket);
  step_.tensors = reinterpret_cast<kernels::TensorEntry*>(base + tensors);
  step_.tile_owners = reinterpret_cast<uint32_t*>(base + tile_owners);
  step_.inputs = reinterpret_cast<kernels::TensorInput*>(upload_);
  step_.groups = reinterpret_cast<kernels::Adam::Group*>(upload_ + input_bytes);
  step_.norm_parts = reinterpret_cast<double*>(base + parts);
  step_.decisions =
      reinterpret_cast<kernels::TensorDecision*>(base + decisions);
  if (journal) {
    step_.decisions = journal->decisions;
    log_ = journal->log;
  }
  RETURN_IF_ERROR(backend_->Zero(step_.ticket, sizeof(uint32_t), stream));
  RETURN_IF_ERROR(backend_->Write(
      base + tensors, AsBytes<kernels::TensorEntry>(entries_), stream));
  return backend_->Write(base + tile_owners, AsBytes<uint32_t>(owners), stream);
}

absl::StatusOr<CheckedStep> StepPlan::Check(const StepInput& input) const {
  if (input.groups.size() < group_count_) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the step has options for %d groups; give them for all %d",
        input.groups.size(), group_count_));
  }
  const bool own_gradients = input.gradients.empty();
  if (!own_gradients && input.gradients.size() != parameters_.size()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the step has %d gradients for %d parameters; give null for a missing "
        "one",
        input.gradients.size(), parameters_.size()));
  }
  if (input.max_grad_norm != kInfinity) {
    RETURN_IF_ERROR(
        CheckRange("max_grad_norm", input.max_grad_norm, kInfinity));
  }
  RETURN_IF_ERROR(
      CheckRange("gradient_factor", input.gradient_factor, kInfinity));

  CheckedStep step = {.scalars = input};
  step.scalars.groups = {};
  step.scalars.gradients = {};
  for (const AdamOptions& options : input.groups.first(group_count_)) {
    RETURN_IF_ERROR(CheckOptions(options));
    step.groups.push_back({
        .learning_rate = options.learning_rate,
        .beta1 = options.beta1,
        .beta2 = options.beta2,
        .epsilon = options.epsilon,
        .weight_decay = options.weight_decay,
        .decoupled = options.adam_w_mode,
        .bias_correction = options.bias_correction,
    });
  }
  step.tensors.reserve(parameters_.size());
  for (size_t i = 0; i < parameters_.size(); ++i) {
    step.tensors.push_back(
        {own_gradients ? parameters_[i].gradient : input.gradients[i],
         parameters_[i].masked});
  }
  return step;
}

absl::Status StepPlan::CheckPrune(size_t index, uint64_t stride) const {
  if (index >= parameters_.size()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("cannot prune parameter %d: the optimizer has %d",
                        index, parameters_.size()));
  }
  const Parameter& parameter = parameters_[index];
  if (stride == 0 || stride > parameter.size / 4 ||
      parameter.size % (4 * stride) != 0) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "parameter %d has %d elements, which do not divide into fours that "
        "lie %d apart; pad it or leave it dense",
        index, parameter.size, stride));
  }
  if (parameter.mask == nullptr) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "parameter %d has no room for a mask; set Parameter::mask", index));
  }
  return absl::OkStatus();
}

absl::Status StepPlan::Decide(const CheckedStep& step, Stream stream) {
  RETURN_IF_ERROR(backend_->Upload(upload_,
                                   {AsBytes<kernels::TensorInput>(step.tensors),
                                    AsBytes<kernels::Adam::Group>(step.groups)},
                                   stream));
  step_.gradient_factor = step.scalars.gradient_factor;
  step_.max_norm = step.scalars.max_grad_norm;
  step_.loss_scale = step.scalars.loss_scale;
  step_.found_inf = step.scalars.found_inf;
  step_.report = step.scalars.report;

  bool copies = false;
  if (log_.writers != nullptr) {
    RETURN_IF_ERROR(backend_->Zero(log_.done, step_.tile_count, stream));
    for (size_t i = 0; i < entries_.size() && !copies; ++i) {
      const void* gradient = step.tensors[i].gradient;
      copies = gradient != nullptr && gradient != entries_[i].kept_gradient;
    }
  }
  if (copies || step_.max_norm > 0) {
    RETURN_IF_ERROR(backend_->kernels().Scan(step_, stream));
  }
  return backend_->kernels().Decide(step_, stream);
}

absl::Status StepPlan::Update(Stream stream) const {
  return backend_->kernels().Update(step_, log_, stream);
}

absl::Status StepPlan::Replay(Stream stream) const {
  return backend_->kernels().Replay(step_, log_, stream);
}

absl::Status StepPlan::Prune(size_t index, uint64_t stride, Stream stream) {
  RETURN_IF_ERROR(backend_->kernels().Prune(entries_[index], stride, stream));
  parameters_[index].masked = true;
  return absl::OkStatus();
}

}  // namespace gpumemd
