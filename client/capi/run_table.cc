// A job's table and its RunSpec, between their C and C++ forms.

#include <algorithm>
#include <span>
#include <utility>

#include "client/capi/boundary.h"
#include "client/capi/optimizer.h"
#include "client/capi/run.h"
#include "proto/limits.h"

namespace gpumemd::capi {
namespace {

constexpr std::pair<uint32_t, bool StateTensor::*> kStateFlags[] = {
    {GPUMEMD_STATE_ON_HOST, &StateTensor::on_host},
    {GPUMEMD_STATE_FROZEN, &StateTensor::frozen},
    {GPUMEMD_STATE_ALLOW_NON_FINITE, &StateTensor::allow_non_finite},
    {GPUMEMD_STATE_PER_RANK, &StateTensor::per_rank},
    {GPUMEMD_STATE_BITS, &StateTensor::bits}};

std::string OrEmpty(const char* text) { return text != nullptr ? text : ""; }

absl::Status AddSettings(
    const char* const* settings, uint64_t count,
    std::vector<std::pair<std::string, std::string>>& into) {
  REQUIRE_ARRAY(settings, count);
  for (uint64_t i = 0; i < count; ++i) {
    REQUIRE(settings[2 * i]);
    REQUIRE(settings[2 * i + 1]);
    into.emplace_back(settings[2 * i], settings[2 * i + 1]);
  }
  return absl::OkStatus();
}

absl::StatusOr<StateTensor> ToStateTensor(const gpumemd_state_tensor& given) {
  ASSIGN_OR_RETURN(std::vector<TensorSpec> spec, ToSpecs(&given.spec, 1));
  StateTensor tensor = {.spec = std::move(spec[0]),
                        .role = static_cast<StateRole>(given.role),
                        .data = given.data,
                        .storage = OrEmpty(given.storage),
                        .storage_offset = given.storage_offset,
                        .storage_bytes = given.storage_bytes,
                        .whole = OrEmpty(given.whole),
                        .scales = OrEmpty(given.scales),
                        .shared_pool = OrEmpty(given.shared_pool),
                        .shared_name = OrEmpty(given.shared_name)};
  uint32_t unknown = given.flags & ~GPUMEMD_STATE_SLICE;
  for (const auto& [flag, member] : kStateFlags) {
    tensor.*member = (given.flags & flag) != 0;
    unknown &= ~flag;
  }
  if (unknown != 0) {
    return absl::InvalidArgumentError(
        "this library does not know one of a tensor's flags; upgrade it");
  }
  if ((given.flags & GPUMEMD_STATE_SLICE) == 0) return tensor;
  if (given.whole_rank < 0 || given.whole_rank > kMaxDimensions) {
    return absl::InvalidArgumentError("whole_rank must be from 0 to 64");
  }
  REQUIRE_ARRAY(given.whole_shape, given.whole_rank);
  const int64_t* strides = given.whole_strides;
  tensor.slice = {{given.whole_shape, given.whole_shape + given.whole_rank},
                  {strides, strides + (strides ? given.whole_rank : 0)},
                  given.slice_start,
                  given.slice_count};
  return tensor;
}

gpumemd_state_tensor FromStateTensor(const StateTensor& tensor) {
  const TensorSpec& spec = tensor.spec;
  gpumemd_state_tensor result = {
      .spec = {spec.name.c_str(), static_cast<int32_t>(spec.dtype),
               static_cast<int32_t>(spec.shape.size()), spec.shape.data(),
               spec.strides.data()},
      .role = static_cast<int32_t>(tensor.role),
      .storage = tensor.storage.c_str(),
      .storage_offset = tensor.storage_offset,
      .storage_bytes = tensor.storage_bytes,
      .whole = tensor.whole.c_str(),
      .scales = tensor.scales.c_str(),
      .shared_pool = tensor.shared_pool.c_str(),
      .shared_name = tensor.shared_name.c_str()};
  for (const auto& [flag, member] : kStateFlags) {
    if (tensor.*member) result.flags |= flag;
  }
  if (!tensor.slice) return result;
  result.flags |= GPUMEMD_STATE_SLICE;
  result.whole_rank = std::ssize(tensor.slice->whole_shape);
  result.whole_shape = tensor.slice->whole_shape.data();
  result.whole_strides = tensor.slice->whole_strides.data();
  result.slice_start = tensor.slice->start;
  result.slice_count = tensor.slice->count;
  return result;
}

absl::Status CheckReserved(const auto& words) {
  if (std::ranges::count(words, 0) == std::ssize(words))
    return absl::OkStatus();
  return absl::InvalidArgumentError(
      "a reserved field is not zero; list a sharded optimizer's slices in a "
      "gpumemd_state_table instead");
}

}  // namespace

absl::StatusOr<StateTable> ToStateTable(const gpumemd_state_table* table) {
  REQUIRE(table);
  REQUIRE_ARRAY(table->tensors, table->tensor_count);
  REQUIRE_ARRAY(table->description, table->description_bytes);
  StateTable converted = {
      .description = {table->description,
                      table->description + table->description_bytes}};
  converted.tensors.reserve(table->tensor_count);
  for (const auto& tensor : std::span(table->tensors, table->tensor_count)) {
    ASSIGN_OR_RETURN(converted.tensors.emplace_back(), ToStateTensor(tensor));
  }
  RETURN_IF_ERROR(
      AddSettings(table->settings, table->setting_count, converted.settings));
  return converted;
}

absl::StatusOr<RunSpec> ToRunSpec(const gpumemd_run_spec* spec) {
  REQUIRE(spec);
  REQUIRE_ARRAY(spec->trained, spec->trained_count);
  REQUIRE_ARRAY(spec->rules, spec->optimizer_count);
  REQUIRE_ARRAY(spec->shards, spec->shard_count);
  RETURN_IF_ERROR(CheckReserved(spec->reserved));
  RunSpec converted;
  ASSIGN_OR_RETURN(converted.weights,
                   ToSpecs(spec->weights, spec->weight_count));
  ASSIGN_OR_RETURN(converted.buffers,
                   ToSpecs(spec->buffers, spec->buffer_count));
  for (const int32_t rule : std::span(spec->rules, spec->optimizer_count)) {
    converted.optimizers.push_back({static_cast<Rule>(rule)});
  }
  for (const auto& trained : std::span(spec->trained, spec->trained_count)) {
    RETURN_IF_ERROR(CheckReserved(trained.reserved));
    if (trained.optimizer >= spec->optimizer_count) {
      return absl::InvalidArgumentError(
          "a trained weight's optimizer must be below optimizer_count");
    }
    converted.optimizers[trained.optimizer].parameters.push_back({
        .weight = trained.weight,
        .group = trained.group,
        .masked = trained.masked != 0,
        .master = trained.master != 0 ? std::optional(static_cast<MasterKind>(
                                            trained.master_kind))
                                      : std::nullopt,
        .momentum = trained.no_momentum == 0,
        .gradient_dtype = OptionalDType(trained.gradient_dtype),
        .replicas = std::max(trained.replicas, 1U),
        .state_dtype =
            OptionalDType(trained.state_dtype).value_or(DType::kFloat32),
        .scaled_state = trained.scaled_state != 0,
    });
  }
  for (const gpumemd_shard& shard :
       std::span(spec->shards, spec->shard_count)) {
    REQUIRE_ARRAY(shard.whole_shape, shard.dimensions);
    converted.shards.push_back(
        {shard.weight,
         {shard.whole_shape, shard.whole_shape + shard.dimensions},
         shard.has_start != 0 ? std::optional(shard.start) : std::nullopt});
  }
  RETURN_IF_ERROR(
      AddSettings(spec->settings, spec->setting_count, converted.settings));
  return converted;
}

}  // namespace gpumemd::capi

int gpumemd_run_table(gpumemd_run* run, gpumemd_state_table* table) {
  return gpumemd::capi::Guard([&] {
    REQUIRE(run);
    REQUIRE(table);
    const gpumemd::StateTable& own = run->run.table();
    run->tensors.resize(own.tensors.size());
    std::ranges::transform(own.tensors, run->tensors.begin(),
                           gpumemd::capi::FromStateTensor);
    run->settings.clear();
    for (const auto& [name, value] : own.settings) {
      run->settings.insert(run->settings.end(), {name.c_str(), value.c_str()});
    }
    *table = {run->tensors.data(),    run->tensors.size(),
              run->settings.data(),   own.settings.size(),
              own.description.data(), own.description.size()};
    return absl::OkStatus();
  });
}
