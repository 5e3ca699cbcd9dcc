#include "client/capi/optimizer.h"

#include <algorithm>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "client/capi/boundary.h"
#include "platform/text.h"

using gpumemd::DType;
using gpumemd::capi::AsStream;
using gpumemd::capi::Guard;
using gpumemd::capi::OptionalDType;

namespace {

gpumemd::StateArray FromC(const gpumemd_state_array& array) {
  return {array.data, OptionalDType(array.dtype).value_or(DType::kFloat32),
          array.scales};
}

gpumemd_state_array ToC(const gpumemd::StateArray& array) {
  return {array.data, static_cast<int32_t>(array.dtype), array.scales};
}

gpumemd::Parameter FromC(const gpumemd_parameter& p) {
  return {.dtype = static_cast<DType>(p.dtype),
          .gradient_dtype = OptionalDType(p.gradient_dtype),
          .size = p.size,
          .weight = p.weight,
          .gradient = p.gradient,
          .master = FromC(p.master),
          .master_kind = static_cast<gpumemd::MasterKind>(p.master_kind),
          .first_moment = FromC(p.first_moment),
          .second_moment = FromC(p.second_moment),
          .gradient_norm = p.gradient_norm,
          .step_count = p.step_count,
          .mask = p.mask,
          .masked = p.masked != 0,
          .group = p.group,
          .replicas = std::max(p.replicas, 1U)};
}

gpumemd_parameter ToC(const gpumemd::Parameter& p) {
  return {.dtype = static_cast<int32_t>(p.dtype),
          .gradient_dtype =
              static_cast<int32_t>(p.gradient_dtype.value_or(p.dtype)),
          .size = p.size,
          .weight = p.weight,
          .gradient = p.gradient,
          .master = ToC(p.master),
          .first_moment = ToC(p.first_moment),
          .second_moment = ToC(p.second_moment),
          .gradient_norm = p.gradient_norm,
          .step_count = p.step_count,
          .mask = p.mask,
          .masked = p.masked ? 1 : 0,
          .master_kind = static_cast<int32_t>(p.master_kind),
          .group = p.group,
          .replicas = p.replicas};
}

absl::StatusOr<gpumemd::GroupOptions> FromC(const gpumemd_group_options& g) {
  if (g.flags >= 2 * GPUMEMD_GROUP_MAXIMIZE) {
    return absl::InvalidArgumentError(
        "this library does not know one of the group's flags; upgrade it");
  }
  const auto has = [&g](uint32_t flag) { return (g.flags & flag) != 0; };
  return gpumemd::GroupOptions{
      .learning_rate = g.learning_rate,
      .beta1 = g.beta1,
      .beta2 = g.beta2,
      .epsilon = g.epsilon,
      .weight_decay = g.weight_decay,
      .dampening = g.dampening,
      .decoupled_decay = has(GPUMEMD_GROUP_DECOUPLED_DECAY),
      .bias_correction = has(GPUMEMD_GROUP_BIAS_CORRECTION),
      .gradient_averaging = has(GPUMEMD_GROUP_GRADIENT_AVERAGING),
      .nesterov = has(GPUMEMD_GROUP_NESTEROV),
      .always_adapt = has(GPUMEMD_GROUP_ALWAYS_ADAPT),
      .max_norm = has(GPUMEMD_GROUP_MAX_NORM),
      .norm_starts_at_zero = has(GPUMEMD_GROUP_NORM_STARTS_AT_ZERO),
      .device_learning_rate = g.device_learning_rate,
      .unscale_gradients = has(GPUMEMD_GROUP_UNSCALE_GRADIENTS),
      .maximize = has(GPUMEMD_GROUP_MAXIMIZE)};
}

void AddDetails(const gpumemd_parameter_details& from, gpumemd::Parameter& to) {
  to.largest_moment = FromC(from.largest_moment);
  to.matrix = {from.rows, from.columns, from.column_major != 0,
               from.sharded != 0};
  to.key = from.key;
}

absl::Status SetOption(const gpumemd_named_option& option,
                       std::span<gpumemd::GroupOptions> groups) {
  REQUIRE(option.name);
  if (option.group >= groups.size()) {
    return absl::InvalidArgumentError(
        "a named option is for a group that the step does not have");
  }
  gpumemd::GroupOptions& group = groups[option.group];
  const std::string_view name = option.name;
  // The step refuses a count that is out of range.
  const int count = option.value >= 0 && option.value < 1000
                        ? static_cast<int>(option.value)
                        : 1000;
  if (name == "learning_rate_decay") {
    group.learning_rate_decay = option.value;
  } else if (name == "muon_scaling") {
    group.muon_scaling = static_cast<gpumemd::MuonScaling>(count);
  } else if (name == "newton_schulz.a") {
    group.newton_schulz.a = option.value;
  } else if (name == "newton_schulz.b") {
    group.newton_schulz.b = option.value;
  } else if (name == "newton_schulz.c") {
    group.newton_schulz.c = option.value;
  } else if (name == "newton_schulz.steps") {
    group.newton_schulz.steps = count;
  } else {
    return absl::InvalidArgumentError("this library has no option " +
                                      gpumemd::Quote(name) +
                                      "; correct the name, or upgrade");
  }
  return absl::OkStatus();
}

int WithInput(gpumemd_optimizer* optimizer, const gpumemd_step_input* input,
              absl::FunctionRef<absl::Status(const gpumemd::StepInput&)> use) {
  return Guard([&] {
    REQUIRE(optimizer);
    REQUIRE(input);
    return gpumemd::capi::WithStepInput(
        *input, optimizer->optimizer.parameters().size(), use);
  });
}

}  // namespace

absl::Status gpumemd::capi::WithStepInput(
    const gpumemd_step_input& input, size_t parameter_count,
    absl::FunctionRef<absl::Status(const StepInput&)> use) {
  REQUIRE_ARRAY(input.groups, input.group_count);
  REQUIRE_ARRAY(input.mesh, input.mesh_count);
  std::vector<GroupOptions> groups;
  for (const auto& group : std::span(input.groups, input.group_count)) {
    ASSIGN_OR_RETURN(groups.emplace_back(), FromC(group));
  }
  std::vector<Communicator*> mesh;
  for (auto* communicator : std::span(input.mesh, input.mesh_count)) {
    REQUIRE(communicator);
    mesh.push_back(&communicator->communicator);
  }
  const size_t count = input.gradients != nullptr ? parameter_count : 0;
  return use({.groups = groups,
              .gradients = {input.gradients, count},
              .gradient_factor = input.gradient_factor,
              .max_grad_norm = input.max_grad_norm,
              .mesh = mesh,
              .loss_scale = input.loss_scale,
              .found_inf = input.found_inf,
              .squared_norm = input.squared_norm,
              .report = input.report,
              .overflow = input.overflow});
}

int gpumemd_state_array_decode(const gpumemd_state_array* array, uint64_t size,
                               float* values) {
  return Guard([&] {
    REQUIRE(array);
    return FromC(*array).Decode(size, values);
  });
}

int gpumemd_state_array_encode(const gpumemd_state_array* array, uint64_t size,
                               const float* values) {
  return Guard([&] {
    REQUIRE(array);
    return FromC(*array).Encode(size, values);
  });
}

int gpumemd_optimizer_create(const char* device, int32_t rule,
                             const gpumemd_parameter* parameters,
                             uint64_t count, void* stream,
                             gpumemd_optimizer** optimizer) {
  return gpumemd_optimizer_create_with(device, rule, parameters, nullptr, count,
                                       nullptr, stream, optimizer);
}

int gpumemd_optimizer_create_with(const char* device, int32_t rule,
                                  const gpumemd_parameter* parameters,
                                  const gpumemd_parameter_details* details,
                                  uint64_t count,
                                  const gpumemd_muon_options* muon,
                                  void* stream, gpumemd_optimizer** optimizer) {
  return Guard([&]() -> absl::Status {
    REQUIRE(device);
    REQUIRE_ARRAY(parameters, count);
    REQUIRE(optimizer);
    std::vector<gpumemd::Parameter> converted;
    converted.reserve(count);
    for (const gpumemd_parameter& parameter : std::span(parameters, count)) {
      converted.push_back(FromC(parameter));
      if (details != nullptr) AddDetails(*details++, converted.back());
    }
    gpumemd::MuonOptions options;
    if (muon != nullptr) {
      if (muon->shards != nullptr) options.shards = &muon->shards->communicator;
      if (muon->replicas != nullptr)
        options.replicas = &muon->replicas->communicator;
      options.ranks_agree = muon->ranks_agree != 0;
      if (muon->scratch_limit != 0) options.scratch_limit = muon->scratch_limit;
    }
    ASSIGN_OR_RETURN(const auto parsed, gpumemd::Device::Parse(device));
    ASSIGN_OR_RETURN(auto created, gpumemd::FusedOptimizer::Create(
                                       parsed, static_cast<gpumemd::Rule>(rule),
                                       converted, AsStream(stream), options));
    *optimizer = new gpumemd_optimizer{std::move(created)};
    return absl::OkStatus();
  });
}

void gpumemd_optimizer_release(gpumemd_optimizer* optimizer) {
  delete optimizer;
}

int gpumemd_optimizer_describe(gpumemd_optimizer* optimizer,
                               uint64_t* scratch_bytes,
                               const char** product_library) {
  return Guard([&] {
    REQUIRE(optimizer);
    REQUIRE(scratch_bytes);
    REQUIRE(product_library);
    *scratch_bytes = optimizer->optimizer.scratch_bytes();
    *product_library = optimizer->product_library.c_str();
    return absl::OkStatus();
  });
}

int gpumemd_optimizer_step(gpumemd_optimizer* optimizer,
                           const gpumemd_step_input* input, void* stream) {
  return gpumemd_optimizer_step_with(optimizer, input, nullptr, 0, nullptr,
                                     stream);
}

int gpumemd_optimizer_step_with(gpumemd_optimizer* optimizer,
                                const gpumemd_step_input* input,
                                const gpumemd_named_option* options,
                                uint64_t option_count, void* scratch,
                                void* stream) {
  return WithInput(optimizer, input, [&](gpumemd::StepInput converted) {
    REQUIRE_ARRAY(options, option_count);
    std::vector groups(converted.groups.begin(), converted.groups.end());
    for (const gpumemd_named_option& option :
         std::span(options, option_count)) {
      RETURN_IF_ERROR(SetOption(option, groups));
    }
    converted.groups = groups;
    converted.scratch = scratch;
    return optimizer->optimizer.Step(converted, AsStream(stream));
  });
}

int gpumemd_optimizer_squared_norm(gpumemd_optimizer* optimizer,
                                   const gpumemd_step_input* input,
                                   double* result, void* stream) {
  return WithInput(optimizer, input, [&](const gpumemd::StepInput& converted) {
    return optimizer->optimizer.SquaredNorm(converted, result,
                                            AsStream(stream));
  });
}

int gpumemd_optimizer_set_mask(gpumemd_optimizer* optimizer, uint64_t parameter,
                               const uint8_t* mask, void* stream) {
  return Guard([&] {
    REQUIRE(optimizer);
    return optimizer->optimizer.SetMask(parameter, mask, AsStream(stream));
  });
}

int gpumemd_optimizer_parameters(gpumemd_optimizer* optimizer,
                                 gpumemd_parameter* parameters,
                                 uint64_t count) {
  return Guard([&] {
    REQUIRE(optimizer);
    REQUIRE_ARRAY(parameters, count);
    if (count != optimizer->optimizer.parameters().size()) {
      return absl::InvalidArgumentError(
          "count must be the optimizer's number of parameters");
    }
    for (const gpumemd::Parameter& each : optimizer->optimizer.parameters()) {
      *parameters++ = ToC(each);
    }
    return absl::OkStatus();
  });
}

int gpumemd_loss_scale_update(const char* device, gpumemd_loss_scale* state,
                              const gpumemd_loss_scale_options* options,
                              void* stream) {
  return Guard([&]() -> absl::Status {
    REQUIRE(device);
    REQUIRE(options);
    ASSIGN_OR_RETURN(const auto parsed, gpumemd::Device::Parse(device));
    return gpumemd::UpdateLossScale(
        parsed, reinterpret_cast<gpumemd::LossScale*>(state),
        gpumemd::capi::ToLossScaleOptions(*options), AsStream(stream));
  });
}
