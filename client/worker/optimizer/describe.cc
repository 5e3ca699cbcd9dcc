#include "client/worker/optimizer/describe.h"

#include <cmath>
#include <cstdint>

#include "absl/strings/str_format.h"
#include "client/worker/optimizer/step_tables.h"
#include "platform/status_macros.h"

namespace gpumemd {
namespace {

using kernels::Column;
using kernels::FloatType;

constexpr uint32_t kMaxGroups = 1 << 20;

static_assert(StateArray::kScaleBlock == kernels::kScaleBlock);
static_assert(sizeof(LossScale) == sizeof(kernels::LossScale));

absl::StatusOr<Column> ColumnOf(const char* name, const StateArray& array,
                                bool required) {
  if (required && array.data == nullptr) {
    return absl::InvalidArgumentError(absl::StrFormat("needs a %s", name));
  }
  const auto type = FloatTypeOf(array.dtype);
  if (!type) {
    return absl::InvalidArgumentError(
        absl::StrFormat("must have a float32, float16 or bfloat16 %s", name));
  }
  if (array.scales != nullptr && type == FloatType::kFloat32) {
    return absl::InvalidArgumentError(
        absl::StrFormat("has a float32 %s, which takes no scales", name));
  }
  return Column{array.data, array.scales, *type};
}

absl::Status DescribeMaster(const Parameter& parameter,
                            kernels::TensorEntry& entry) {
  entry.master_kind = kernels::Master::kNone;
  StateArray master = parameter.master;
  if (master.data == nullptr) return absl::OkStatus();
  switch (parameter.master_kind) {
    case MasterKind::kFollowing:
      if (parameter.dtype == DType::kFloat32 ||
          master.dtype != DType::kFloat32) {
        return absl::InvalidArgumentError(
            "needs 16-bit weights and a float32 master for the master to "
            "follow them");
      }
      break;
    case MasterKind::kRemainder:
      if (parameter.dtype != DType::kBFloat16 ||
          master.dtype != DType::kInt16 || master.scales != nullptr) {
        return absl::InvalidArgumentError(
            "needs bfloat16 weights and an unscaled int16 master to keep "
            "remainders");
      }
      master.dtype = DType::kBFloat16;  // Of the same width.
      break;
    case MasterKind::kLeading:
      break;
    default:
      return absl::InvalidArgumentError("has an unknown kind of master");
  }
  ASSIGN_OR_RETURN(entry.master, ColumnOf("master", master, false));
  entry.master_kind = static_cast<kernels::Master>(parameter.master_kind);
  return absl::OkStatus();
}

void ChoosePath(kernels::TensorEntry& entry) {
  entry.aligned = true;
  entry.plain = entry.master.data == nullptr &&
                entry.gradient_type == FloatType::kFloat32;
  for (const Column& column :
       {entry.weight, entry.master, entry.first_moment, entry.second_moment}) {
    const uintptr_t quad = uintptr_t{4} * kernels::SizeOf(column.type);
    entry.aligned &= reinterpret_cast<uintptr_t>(column.data) % quad == 0;
    entry.plain &= column.type == FloatType::kFloat32;
  }
}

}  // namespace

absl::Status CheckRule(Rule rule) {
  if (rule >= Rule::kAdam && rule <= Rule::kAdagrad) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("there is no update rule %d", static_cast<int>(rule)));
}

bool HasFirstMoment(Rule rule) { return rule != Rule::kAdagrad; }

bool HasSecondMoment(Rule rule) {
  return rule != Rule::kSgd && rule != Rule::kNovoGrad;
}

absl::Status CheckRange(const char* name, double value, double limit) {
  if (value >= 0 && value < limit) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat(
      "%s is %g; it must be at least 0 and below %g", name, value, limit));
}

absl::StatusOr<kernels::TensorEntry> Describe(Rule rule,
                                              const Parameter& parameter) {
  const auto refuse = [](const char* why) {
    return absl::InvalidArgumentError(why);
  };
  const bool filled = parameter.size != 0;
  kernels::TensorEntry entry = {.mask = parameter.mask,
                                .step_count = parameter.step_count,
                                .gradient_norm = parameter.gradient_norm,
                                .size = parameter.size,
                                .group = parameter.group,
                                .replicas = parameter.replicas};
  ASSIGN_OR_RETURN(
      entry.weight,
      ColumnOf("weight", {parameter.weight, parameter.dtype}, filled));
  const DType gradient = parameter.gradient_dtype.value_or(parameter.dtype);
  ASSIGN_OR_RETURN(const Column gradients,
                   ColumnOf("gradient", {.dtype = gradient}, false));
  entry.gradient_type = gradients.type;
  if (parameter.group >= kMaxGroups) return refuse("needs a group below 2^20");
  if (parameter.replicas == 0) return refuse("needs 1 replica or more");
  if (parameter.step_count == nullptr) return refuse("needs a step_count");
  if (rule == Rule::kNovoGrad && parameter.gradient_norm == nullptr) {
    return refuse("needs a gradient_norm");
  }
  if (HasFirstMoment(rule)) {
    ASSIGN_OR_RETURN(entry.first_moment,
                     ColumnOf("first_moment", parameter.first_moment,
                              filled && rule != Rule::kSgd));
  }
  if (HasSecondMoment(rule)) {
    ASSIGN_OR_RETURN(
        entry.second_moment,
        ColumnOf("second_moment", parameter.second_moment, filled));
  }
  if (filled && parameter.masked && parameter.mask == nullptr) {
    return refuse("is marked masked, so it needs a mask");
  }
  RETURN_IF_ERROR(DescribeMaster(parameter, entry));
  ChoosePath(entry);
  return entry;
}

absl::StatusOr<kernels::Group> Describe(Rule rule,
                                        const GroupOptions& options) {
  const bool sgd = rule == Rule::kSgd;
  RETURN_IF_ERROR(
      CheckRange("the learning rate", options.learning_rate, INFINITY));
  RETURN_IF_ERROR(CheckRange(sgd ? "the momentum" : "beta1", options.beta1,
                             sgd ? INFINITY : 1));
  RETURN_IF_ERROR(CheckRange("beta2", options.beta2, 1));
  RETURN_IF_ERROR(CheckRange("epsilon", options.epsilon, INFINITY));
  RETURN_IF_ERROR(CheckRange("the dampening", options.dampening, INFINITY));
  RETURN_IF_ERROR(
      CheckRange("the weight decay", options.weight_decay, INFINITY));
  return kernels::Group{
      .learning_rate = options.learning_rate,
      .beta1 = options.beta1,
      .beta2 = options.beta2,
      .epsilon = options.epsilon,
      .weight_decay = options.weight_decay,
      .dampening = options.dampening,
      .device_learning_rate = options.device_learning_rate,
      .decoupled = options.decoupled_decay,
      .bias_correction = options.bias_correction,
      .gradient_averaging = options.gradient_averaging,
      .nesterov = options.nesterov,
      .always_adapt = options.always_adapt,
      .max_norm = options.max_norm,
      .norm_starts_at_zero = options.norm_starts_at_zero,
      .unscale_gradients = options.unscale_gradients,
  };
}

absl::StatusOr<kernels::LossScaleOptions> Describe(
    const LossScaleOptions& options) {
  const bool valid = options.growth_factor >= 1 && options.backoff_factor > 0 &&
                     options.backoff_factor <= 1 &&
                     options.growth_interval >= 1 && options.hysteresis >= 1;
  if (!valid) {
    return absl::InvalidArgumentError(
        "a loss scale needs a growth_factor, growth_interval and hysteresis of "
        "1 or more, and a backoff_factor above 0 and at most 1");
  }
  RETURN_IF_ERROR(CheckRange("min_scale", options.min_scale, INFINITY));
  return kernels::LossScaleOptions{
      options.growth_factor, options.backoff_factor, options.growth_interval,
      options.hysteresis, options.min_scale};
}

absl::StatusOr<kernels::LossScale*> Describe(LossScale* state) {
  if (state == nullptr) {
    return absl::InvalidArgumentError("the loss scale's state is null");
  }
  return reinterpret_cast<kernels::LossScale*>(state);
}

}  // namespace gpumemd
