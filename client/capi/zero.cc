#include <span>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "client/capi/boundary.h"
#include "client/capi/optimizer.h"
#include "gpumemd/distributed_fused_adam.h"

using gpumemd::DistributedFusedAdam;
using gpumemd::DType;
using gpumemd::capi::AsStream;
using gpumemd::capi::Guard;

struct gpumemd_zero {
  DistributedFusedAdam adam;
};

namespace {

gpumemd::ShardedParameter ToParameter(const gpumemd_zero_parameter& from) {
  return {.dtype = static_cast<DType>(from.dtype),
          .size = from.size,
          .weight = from.weight,
          .group = from.group,
          .gradient_dtype = static_cast<DType>(from.gradient_dtype),
          .state_dtype = static_cast<DType>(from.state_dtype),
          .gradient_sync_dtype = static_cast<DType>(from.gradient_sync_dtype),
          .parameter_sync_dtype = static_cast<DType>(from.parameter_sync_dtype),
          .starts_bucket = from.starts_bucket != 0};
}

std::vector<gpumemd::ShardedParameter> ToParameters(
    std::span<const gpumemd_zero_parameter> from) {
  std::vector<gpumemd::ShardedParameter> converted;
  for (const auto& parameter : from)
    converted.push_back(ToParameter(parameter));
  return converted;
}

gpumemd_trained FromTrained(const gpumemd::RunSpec::Trained& from) {
  const auto [start, size] = from.fragment.value_or(gpumemd::RunSpec::Range{});
  return {.weight = from.weight,
          .group = from.group,
          .master = from.master ? 1 : 0,
          .master_kind =
              static_cast<int32_t>(from.master.value_or(gpumemd::MasterKind{})),
          .gradient_dtype =
              static_cast<int32_t>(from.gradient_dtype.value_or(DType{})),
          .state_dtype = static_cast<int32_t>(from.state_dtype),
          .scaled_state = from.scaled_state ? 1 : 0,
          .is_fragment = from.fragment ? 1 : 0,
          .fragment_start = start,
          .fragment_size = size};
}

gpumemd::ShardingOptions ToOptions(const gpumemd_zero_options& from) {
  gpumemd::ShardingOptions options = {
      .average_gradients = from.average_gradients != 0,
      .bucket_bytes = from.bucket_bytes,
      .pipeline_size = from.pipeline_size,
      .contiguous_gradients = from.contiguous_gradients != 0,
      .contiguous_parameters = from.contiguous_parameters != 0,
      .overlap_parameter_sync = from.overlap_parameter_sync != 0,
      .masters = static_cast<gpumemd::ShardedMasters>(from.masters),
      .scaled_states = from.scaled_states != 0};
  if (from.replicas != nullptr) options.replicas = from.replicas->communicator;
  if (from.durable != nullptr) options.durable = from.durable->optimizer;
  if (from.allocate == nullptr) return options;
  options.allocate = [from](gpumemd::ShardedBuffer buffer,
                            uint64_t bytes) -> absl::StatusOr<void*> {
    void* memory =
        from.allocate(static_cast<int32_t>(buffer), bytes, from.context);
    if (memory != nullptr) return memory;
    return absl::ResourceExhaustedError(absl::StrCat(
        "allocate has no room for ", bytes, " bytes; free some memory"));
  };
  return options;
}

template <typename Item>
std::vector<Item> ToItems(const gpumemd_zero_item* items, uint64_t count) {
  std::vector<Item> result;
  result.reserve(count);
  for (const auto& [parameter, data] : std::span(items, count)) {
    result.push_back({parameter, static_cast<const uint8_t*>(data)});
  }
  return result;
}

gpumemd::UnshardedState ToState(const gpumemd_zero_state& from) {
  return {from.first_moment, from.second_moment, from.master, from.step_count};
}

}  // namespace

int gpumemd_zero_create(const gpumemd_communicator* shards,
                        const gpumemd_zero_parameter* parameters,
                        uint64_t count, const gpumemd_zero_options* options,
                        gpumemd_zero_place* places, void* stream,
                        gpumemd_zero** zero) {
  return Guard([&]() -> absl::Status {
    REQUIRE(shards);
    REQUIRE_ARRAY(parameters, count);
    REQUIRE_ARRAY(places, count);
    REQUIRE(options);
    REQUIRE(zero);
    const auto converted = ToParameters({parameters, count});
    ASSIGN_OR_RETURN(auto adam, DistributedFusedAdam::Create(
                                    shards->communicator, converted,
                                    ToOptions(*options), AsStream(stream)));
    for (const DistributedFusedAdam::Place& place : adam.places()) {
      *places++ = {place.weight, place.gradient, place.last_bucket,
                   place.has_master};
    }
    *zero = new gpumemd_zero{std::move(adam)};
    return absl::OkStatus();
  });
}

void gpumemd_zero_release(gpumemd_zero* zero) { delete zero; }

int gpumemd_zero_describe(const gpumemd_communicator* shards,
                          const gpumemd_zero_parameter* parameters,
                          uint64_t count, const gpumemd_zero_options* options,
                          gpumemd_trained* trained, uint64_t room,
                          uint64_t* trained_count) {
  return Guard([&]() -> absl::Status {
    REQUIRE(shards);
    REQUIRE_ARRAY(parameters, count);
    REQUIRE(options);
    REQUIRE_ARRAY(trained, room);
    REQUIRE(trained_count);
    ASSIGN_OR_RETURN(
        const auto optimizer,
        DistributedFusedAdam::Describe(shards->communicator,
                                       ToParameters({parameters, count}),
                                       ToOptions(*options)));
    *trained_count = optimizer.parameters.size();
    for (uint64_t i = 0; i < room && i < *trained_count; ++i) {
      trained[i] = FromTrained(optimizer.parameters[i]);
    }
    return absl::OkStatus();
  });
}

int gpumemd_zero_leave_run(gpumemd_zero* zero, void* const* weights,
                           void* stream) {
  return Guard([&] {
    REQUIRE(zero);
    const size_t count = zero->adam.places().size();
    REQUIRE_ARRAY(weights, count);
    return zero->adam.LeaveRun({weights, count}, AsStream(stream));
  });
}

int gpumemd_zero_add_gradients(gpumemd_zero* zero,
                               const gpumemd_zero_item* gradients,
                               uint64_t count, uint32_t* reduced_buckets,
                               void* stream) {
  return Guard([&] {
    REQUIRE(zero);
    REQUIRE_ARRAY(gradients, count);
    REQUIRE(reduced_buckets);
    absl::Status status = zero->adam.AddGradients(
        ToItems<gpumemd::LocalGradient>(gradients, count), AsStream(stream));
    *reduced_buckets = zero->adam.reduced_buckets();
    return status;
  });
}

int gpumemd_zero_finish_gradients(gpumemd_zero* zero, void* stream) {
  return Guard([&] {
    REQUIRE(zero);
    return zero->adam.FinishGradients(AsStream(stream));
  });
}

int gpumemd_zero_zero_gradients(gpumemd_zero* zero, void* stream) {
  return Guard([&] {
    REQUIRE(zero);
    return zero->adam.ZeroGradients(AsStream(stream));
  });
}

int gpumemd_zero_accumulate_gradients(gpumemd_zero* zero,
                                      const gpumemd_zero_item* gradients,
                                      uint64_t count, void* stream) {
  return Guard([&] {
    REQUIRE(zero);
    REQUIRE_ARRAY(gradients, count);
    return zero->adam.AccumulateGradients(
        ToItems<gpumemd::LocalGradient>(gradients, count), AsStream(stream));
  });
}

int gpumemd_zero_share_gradient(gpumemd_zero* zero, uint64_t parameter) {
  return Guard([&] {
    REQUIRE(zero);
    return zero->adam.ShareGradient(parameter);
  });
}

int gpumemd_zero_squared_norm(gpumemd_zero* zero,
                              const gpumemd_step_input* input,
                              const uint8_t* only, double* result,
                              void* stream) {
  return Guard([&] {
    REQUIRE(zero);
    REQUIRE(input);
    const size_t count = only != nullptr ? zero->adam.places().size() : 0;
    return gpumemd::capi::WithStepInput(
        *input, 0, [&](const gpumemd::StepInput& converted) {
          return zero->adam.SquaredNorm(converted, {only, count}, result,
                                        AsStream(stream));
        });
  });
}

int gpumemd_zero_step(gpumemd_zero* zero, const gpumemd_step_input* input,
                      void* stream) {
  return Guard([&] {
    REQUIRE(zero);
    REQUIRE(input);
    return gpumemd::capi::WithStepInput(
        *input, 0, [&](const gpumemd::StepInput& converted) {
          return zero->adam.Step(converted, AsStream(stream));
        });
  });
}

int gpumemd_zero_wait_for_parameter(gpumemd_zero* zero, uint64_t parameter,
                                    void* stream) {
  return Guard([&] {
    REQUIRE(zero);
    return zero->adam.WaitForParameter(parameter, AsStream(stream));
  });
}

int gpumemd_zero_wait_for_parameters(gpumemd_zero* zero, void* stream) {
  return Guard([&] {
    REQUIRE(zero);
    return zero->adam.WaitForParameters(AsStream(stream));
  });
}

int gpumemd_zero_set_masks(gpumemd_zero* zero, const gpumemd_zero_item* masks,
                           uint64_t count, void* stream) {
  return Guard([&] {
    REQUIRE(zero);
    REQUIRE_ARRAY(masks, count);
    return zero->adam.SetMasks(
        ToItems<DistributedFusedAdam::Mask>(masks, count), AsStream(stream));
  });
}

int gpumemd_zero_follow_weights(gpumemd_zero* zero, uint64_t parameter,
                                void* stream) {
  return Guard([&] {
    REQUIRE(zero);
    return zero->adam.FollowWeights(parameter, AsStream(stream));
  });
}

int gpumemd_zero_read_state(gpumemd_zero* zero, uint64_t parameter,
                            gpumemd_zero_state* state, void* stream) {
  return Guard([&] {
    REQUIRE(zero);
    REQUIRE(state);
    gpumemd::UnshardedState read = ToState(*state);
    RETURN_IF_ERROR(zero->adam.ReadState(parameter, read, AsStream(stream)));
    state->step_count = read.step_count;
    return absl::OkStatus();
  });
}

int gpumemd_zero_write_state(gpumemd_zero* zero, uint64_t parameter,
                             const gpumemd_zero_state* state, void* stream) {
  return Guard([&] {
    REQUIRE(zero);
    REQUIRE(state);
    return zero->adam.WriteState(parameter, ToState(*state), AsStream(stream));
  });
}
