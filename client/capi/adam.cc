#include <span>
#include <utility>
#include <vector>

#include "client/capi/boundary.h"

using gpumemd::capi::AsStream;
using gpumemd::capi::Guard;

int gpumemd_adam_create(const char* device, const gpumemd_parameter* parameters,
                        uint64_t count, void* stream, gpumemd_adam** adam) {
  return Guard([&]() -> absl::Status {
    REQUIRE(device);
    REQUIRE_ARRAY(parameters, count);
    REQUIRE(adam);
    std::vector<gpumemd::Parameter> converted;
    converted.reserve(count);
    for (const gpumemd_parameter& p : std::span(parameters, count)) {
      converted.push_back({static_cast<gpumemd::DType>(p.dtype), p.size,
                           p.weight, p.gradient, p.exp_avg, p.exp_avg_sq,
                           p.step_count, p.mask, p.masked != 0, p.group});
    }
    ASSIGN_OR_RETURN(const auto parsed, gpumemd::Device::Parse(device));
    ASSIGN_OR_RETURN(auto created, gpumemd::FusedAdam::Create(
                                       parsed, converted, AsStream(stream)));
    *adam = new gpumemd_adam{std::move(created)};
    return absl::OkStatus();
  });
}

void gpumemd_adam_release(gpumemd_adam* adam) { delete adam; }

int gpumemd_adam_step(gpumemd_adam* adam, const gpumemd_step_input* input,
                      void* stream) {
  return Guard([&] {
    REQUIRE(adam);
    REQUIRE(input);
    REQUIRE_ARRAY(input->groups, input->group_count);
    std::vector<gpumemd::AdamOptions> groups;
    for (const auto& g : std::span(input->groups, input->group_count)) {
      groups.push_back({g.learning_rate, g.beta1, g.beta2, g.epsilon,
                        g.weight_decay, g.adam_w_mode != 0,
                        g.bias_correction != 0});
    }
    const size_t count =
        input->gradients != nullptr ? adam->adam.parameters().size() : 0;
    return adam->adam.Step({.groups = groups,
                            .gradients = {input->gradients, count},
                            .gradient_factor = input->gradient_factor,
                            .max_grad_norm = input->max_grad_norm,
                            .loss_scale = input->loss_scale,
                            .found_inf = input->found_inf,
                            .report = input->report},
                           AsStream(stream));
  });
}

int gpumemd_adam_prune(gpumemd_adam* adam, uint64_t parameter, uint64_t stride,
                       void* stream) {
  return Guard([&] {
    REQUIRE(adam);
    return adam->adam.Prune(parameter, stride, AsStream(stream));
  });
}

int gpumemd_adam_parameters(gpumemd_adam* adam, gpumemd_parameter* parameters,
                            uint64_t count) {
  return Guard([&] {
    REQUIRE(adam);
    REQUIRE_ARRAY(parameters, count);
    if (count != adam->adam.parameters().size()) {
      return absl::InvalidArgumentError(
          "count must be the optimizer's number of parameters");
    }
    for (const gpumemd::Parameter& p : adam->adam.parameters()) {
      *parameters++ = {static_cast<int32_t>(p.dtype),
                       p.group,
                       p.size,
                       p.weight,
                       p.gradient,
                       p.exp_avg,
                       p.exp_avg_sq,
                       p.step_count,
                       p.mask,
                       p.masked ? 1 : 0};
    }
    return absl::OkStatus();
  });
}
