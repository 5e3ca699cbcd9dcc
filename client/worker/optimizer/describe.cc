#include "client/worker/optimizer/describe.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <span>

#include "absl/strings/str_format.h"
#include "client/worker/optimizer/step_tables.h"
#include "kernels/compact.h"
#include "kernels/rules/select.h"
#include "platform/status_macros.h"

namespace gpumemd {
namespace {

using kernels::Column;
using kernels::FloatType;
using kernels::Form;

constexpr uint32_t kMaxGroups = 1 << 20;

static_assert(StateArray::kScaleBlock == kernels::kScaleBlock);
static_assert(StateArray::kCompactGroup == kernels::kCompactGroup);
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
          (master.dtype != DType::kInt16 && master.dtype != DType::kInt8) ||
          master.scales != nullptr) {
        return absl::InvalidArgumentError(
            "needs bfloat16 weights and an unscaled int16 or int8 master to "
            "keep "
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
  entry.master.compact = parameter.master.dtype == DType::kInt8;
  entry.master_kind = static_cast<kernels::Master>(parameter.master_kind);
  return absl::OkStatus();
}

void ChooseForm(kernels::TensorEntry& entry) {
  const std::array columns = {entry.weight, entry.master, entry.first_moment,
                              entry.second_moment, entry.largest_moment};
  // Of the columns that the tensor has.
  const auto all = [](std::span<const Column> some, auto holds) {
    return std::ranges::all_of(some, [&](const Column& column) {
      return column.data == nullptr || holds(column);
    });
  };
  const auto aligned_to = [&](uintptr_t elements) {
    return all(columns, [&](const Column& column) {
      return reinterpret_cast<uintptr_t>(column.data) %
                 (elements * kernels::ElementBytes(column)) ==
             0;
    });
  };
  const auto compact = [](const Column& column) { return column.compact; };
  const auto float32 = [](const Column& column) {
    return !column.compact && column.type == FloatType::kFloat32;
  };
  const auto unscaled = [](const Column& column) {
    return column.compact || column.scales == nullptr;
  };
  const bool has_master = entry.master.data != nullptr;
  entry.aligned = aligned_to(4);
  if (!has_master && entry.gradient_type == FloatType::kFloat32 &&
      all(columns, float32)) {
    entry.form = Form::kPlain;
  } else if (all(std::span(columns).subspan(1), compact)) {
    entry.form = has_master && entry.gradient_type == FloatType::kBFloat16 &&
                         aligned_to(8)
                     ? Form::kCompactBFloat16
                     : Form::kCompact;
  } else {
    entry.form = all(columns, unscaled) ? Form::kUnscaled : Form::kAny;
  }
}

struct Traits {
  bool known;
  bool has_first_moment;
  bool has_second_moment;
  bool takes_compact_state;
};

Traits TraitsOf(Rule rule) {
  Traits traits = {};
  if (static_cast<uint32_t>(rule) > UINT8_MAX) return traits;
  kernels::WithRule(static_cast<kernels::Rule>(rule), [&](auto of) {
    traits = {true, of.kHasFirstMoment, of.kHasSecondMoment,
              of.kTakesCompactState};
  });
  return traits;
}

}  // namespace

absl::Status CheckRule(Rule rule) {
  if (TraitsOf(rule).known) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("there is no update rule %d", static_cast<int>(rule)));
}

bool HasFirstMoment(Rule rule) { return TraitsOf(rule).has_first_moment; }

bool HasSecondMoment(Rule rule) { return TraitsOf(rule).has_second_moment; }

bool HasCompactColumn(const kernels::TensorEntry& entry) {
  return entry.master.compact || entry.first_moment.compact ||
         entry.second_moment.compact;
}

absl::StatusOr<Column> DescribeMoment(const char* name, const StateArray& array,
                                      bool required, bool is_signed) {
  if (array.dtype != (is_signed ? DType::kInt8 : DType::kUInt8)) {
    return ColumnOf(name, array, required);
  }
  if ((required || array.data != nullptr) &&
      (array.data == nullptr || array.scales == nullptr)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "needs the data and the scales of its compact %s", name));
  }
  return Column{.data = array.data, .scales = array.scales, .compact = true};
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
  const bool is_matrix = rule == Rule::kMuon && parameter.matrix.rows != 0;
  if (is_matrix)
    entry.matrix = {parameter.matrix.rows, parameter.matrix.columns};
  if (HasFirstMoment(rule)) {
    ASSIGN_OR_RETURN(entry.first_moment,
                     DescribeMoment("first_moment", parameter.first_moment,
                                    filled && rule != Rule::kSgd, true));
  }
  if (HasSecondMoment(rule) && !is_matrix) {
    ASSIGN_OR_RETURN(entry.second_moment,
                     DescribeMoment("second_moment", parameter.second_moment,
                                    filled, false));
  }
  if (parameter.largest_moment.data != nullptr) {
    if ((rule != Rule::kAdam && rule != Rule::kMuon) || is_matrix ||
        parameter.largest_moment.dtype != parameter.second_moment.dtype) {
      return refuse(
          "may have a largest_moment only for Adam, and in the dtype of its "
          "second_moment");
    }
    ASSIGN_OR_RETURN(entry.largest_moment,
                     DescribeMoment("largest_moment", parameter.largest_moment,
                                    filled, false));
  }
  if (filled && parameter.masked && parameter.mask == nullptr) {
    return refuse("is marked masked, so it needs a mask");
  }
  RETURN_IF_ERROR(DescribeMaster(parameter, entry));
  if (HasCompactColumn(entry) && !TraitsOf(rule).takes_compact_state) {
    return refuse(
        "has compact state, which this rule does not take; give it 16 or 32 "
        "bits");
  }
  ChooseForm(entry);
  return entry;
}

absl::StatusOr<kernels::Group> Describe(Rule rule,
                                        const GroupOptions& options) {
  const bool sgd = rule == Rule::kSgd;
  const auto& [a, b, c, steps] = options.newton_schulz;
  RETURN_IF_ERROR(
      CheckRange("the learning rate", options.learning_rate, INFINITY));
  RETURN_IF_ERROR(CheckRange(sgd ? "the momentum" : "beta1", options.beta1,
                             sgd ? INFINITY : 1));
  RETURN_IF_ERROR(CheckRange("beta2", options.beta2, 1));
  RETURN_IF_ERROR(CheckRange("epsilon", options.epsilon, INFINITY));
  RETURN_IF_ERROR(CheckRange("the dampening", options.dampening, INFINITY));
  RETURN_IF_ERROR(
      CheckRange("the weight decay", options.weight_decay, INFINITY));
  RETURN_IF_ERROR(CheckRange("the learning rate's decay",
                             options.learning_rate_decay, INFINITY));
  if (!std::isfinite(a + b + c) || steps >= 100 ||
      options.muon_scaling < MuonScaling::kOriginal ||
      options.muon_scaling > MuonScaling::kSpectral) {
    return absl::InvalidArgumentError(
        "Muon needs finite coefficients, fewer than 100 steps, and a scaling "
        "that this library knows");
  }
  return kernels::Group{
      .learning_rate = options.learning_rate,
      .beta1 = options.beta1,
      .beta2 = options.beta2,
      .epsilon = options.epsilon,
      .weight_decay = options.weight_decay,
      .dampening = options.dampening,
      .learning_rate_decay = options.learning_rate_decay,
      .device_learning_rate = options.device_learning_rate,
      .decoupled = options.decoupled_decay,
      .bias_correction = options.bias_correction,
      .gradient_averaging = options.gradient_averaging,
      .nesterov = options.nesterov,
      .always_adapt = options.always_adapt,
      .max_norm = options.max_norm,
      .norm_starts_at_zero = options.norm_starts_at_zero,
      .unscale_gradients = options.unscale_gradients,
      .maximize = options.maximize,
      .muon_scaling = static_cast<kernels::MuonScaling>(options.muon_scaling),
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
