#include "gpumemd/run.h"

#include <algorithm>
#include <span>
#include <utility>

#include "client/capi/boundary.h"
#include "client/capi/optimizer.h"
#include "client/capi/run.h"

using gpumemd::capi::AsStream;
using gpumemd::capi::Guard;
using gpumemd::capi::ToSpecs;

namespace {

absl::Status AddSharding(const gpumemd_run_spec& spec,
                         gpumemd::RunSpec& converted) {
  REQUIRE_ARRAY(spec.gathered, spec.gathered_count);
  REQUIRE_ARRAY(spec.shards, spec.shard_count);
  for (const auto& [weight, optimizer] :
       std::span(spec.gathered, spec.gathered_count)) {
    if (optimizer >= spec.optimizer_count) {
      return absl::InvalidArgumentError(
          "a gathered weight's optimizer must be below optimizer_count");
    }
    converted.optimizers[optimizer].gathered.push_back(weight);
  }
  for (const gpumemd_shard& shard : std::span(spec.shards, spec.shard_count)) {
    REQUIRE_ARRAY(shard.whole_shape, shard.dimensions);
    converted.shards.push_back(
        {shard.weight,
         {shard.whole_shape, shard.whole_shape + shard.dimensions},
         shard.has_start != 0 ? std::optional(shard.start) : std::nullopt});
  }
  return absl::OkStatus();
}

absl::StatusOr<gpumemd::RunSpec> ToRunSpec(const gpumemd_run_spec& spec) {
  REQUIRE_ARRAY(spec.trained, spec.trained_count);
  REQUIRE_ARRAY(spec.settings, spec.setting_count);
  REQUIRE_ARRAY(spec.rules, spec.optimizer_count);
  gpumemd::RunSpec converted;
  ASSIGN_OR_RETURN(converted.weights, ToSpecs(spec.weights, spec.weight_count));
  ASSIGN_OR_RETURN(converted.buffers, ToSpecs(spec.buffers, spec.buffer_count));
  for (const int32_t rule : std::span(spec.rules, spec.optimizer_count)) {
    converted.optimizers.push_back({static_cast<gpumemd::Rule>(rule)});
  }
  for (const auto& trained : std::span(spec.trained, spec.trained_count)) {
    if (trained.optimizer >= spec.optimizer_count) {
      return absl::InvalidArgumentError(
          "a trained weight's optimizer must be below optimizer_count");
    }
    converted.optimizers[trained.optimizer].parameters.push_back({
        .weight = trained.weight,
        .group = trained.group,
        .masked = trained.masked != 0,
        .master = trained.master != 0
                      ? std::optional(static_cast<gpumemd::MasterKind>(
                            trained.master_kind))
                      : std::nullopt,
        .momentum = trained.no_momentum == 0,
        .gradient_dtype = gpumemd::capi::OptionalDType(trained.gradient_dtype),
        .replicas = std::max(trained.replicas, 1U),
        .state_dtype = gpumemd::capi::OptionalDType(trained.state_dtype)
                           .value_or(gpumemd::DType::kFloat32),
        .scaled_state = trained.scaled_state != 0,
        .fragment = trained.is_fragment != 0
                        ? std::optional(gpumemd::RunSpec::Range{
                              trained.fragment_start, trained.fragment_size})
                        : std::nullopt,
    });
  }
  RETURN_IF_ERROR(AddSharding(spec, converted));
  for (uint64_t i = 0; i < spec.setting_count; ++i) {
    REQUIRE(spec.settings[2 * i]);
    REQUIRE(spec.settings[2 * i + 1]);
    converted.settings.emplace_back(spec.settings[2 * i],
                                    spec.settings[2 * i + 1]);
  }
  return converted;
}

absl::StatusOr<gpumemd::RunOptions> ToOptions(
    const gpumemd_run_options& options) {
  constexpr uint32_t kKnown = GPUMEMD_RUN_FRESH | GPUMEMD_RUN_STANDBY |
                              GPUMEMD_RUN_FIRST_FALLBACK_IS_OWN;
  if ((options.flags & ~kKnown) != 0) {
    return absl::InvalidArgumentError(
        "this library does not know one of the run's flags; upgrade it");
  }
  REQUIRE_ARRAY(options.fallbacks, options.fallback_count);
  const std::span fallbacks(options.fallbacks, options.fallback_count);
  for (const char* fallback : fallbacks) REQUIRE(fallback);
  return gpumemd::RunOptions{
      .fresh = (options.flags & GPUMEMD_RUN_FRESH) != 0,
      .standby = (options.flags & GPUMEMD_RUN_STANDBY) != 0,
      .on_wait = gpumemd::capi::ToWaitCallback(options.on_wait,
                                               options.on_wait_context),
      .group =
          options.group != nullptr ? &options.group->communicator : nullptr,
      .stream = AsStream(options.stream),
      .first_step = options.first_step,
      .fallbacks = {fallbacks.begin(), fallbacks.end()},
      .first_fallback_is_own =
          (options.flags & GPUMEMD_RUN_FIRST_FALLBACK_IS_OWN) != 0,
      .check_snapshot =
          [options](std::string_view state, int ranks) {
            if (options.check_snapshot == nullptr) return absl::OkStatus();
            const char* refusal =
                options.check_snapshot(state.data(), state.size(), ranks,
                                       options.check_snapshot_context);
            return refusal == nullptr ? absl::OkStatus()
                                      : absl::FailedPreconditionError(refusal);
          },
  };
}

absl::Status CheckLive(const gpumemd_run* run) {
  REQUIRE(run);
  if (!run->ended) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "the run has ended; resume the job again to go on");
}

int End(gpumemd_run* run, absl::Status (gpumemd::Run::*end)(gpumemd::Stream),
        void* stream) {
  return Guard([&] {
    RETURN_IF_ERROR(CheckLive(run));
    RETURN_IF_ERROR((run->run.*end)(AsStream(stream)));
    run->ended = true;
    return absl::OkStatus();
  });
}

}  // namespace

int gpumemd_run_resume(gpumemd_client* client, const char* name,
                       const char* device, const gpumemd_run_spec* spec,
                       const gpumemd_run_options* options, gpumemd_run** run) {
  return Guard([&]() -> absl::Status {
    REQUIRE(client);
    REQUIRE(name);
    REQUIRE(device);
    REQUIRE(spec);
    REQUIRE(run);
    ASSIGN_OR_RETURN(const auto parsed, gpumemd::Device::Parse(device));
    ASSIGN_OR_RETURN(const auto run_spec, ToRunSpec(*spec));
    ASSIGN_OR_RETURN(
        const auto run_options,
        ToOptions(options != nullptr ? *options : gpumemd_run_options{}));
    ASSIGN_OR_RETURN(auto resumed,
                     gpumemd::Run::Resume(client->client, name, parsed,
                                          run_spec, run_options));
    *run = new gpumemd_run{std::move(resumed), spec->optimizer_count};
    return absl::OkStatus();
  });
}

void gpumemd_run_release(gpumemd_run* run) { delete run; }

int gpumemd_run_describe(gpumemd_run* run, gpumemd_run_info* info) {
  return Guard([&] {
    REQUIRE(run);
    REQUIRE(info);
    const gpumemd::Recovery& recovery = run->run.recovery();
    *info = {
        .step = run->run.step(),
        .deaths = recovery.deaths,
        .age_seconds = absl::ToDoubleSeconds(recovery.age),
        .state = recovery.state.data(),
        .state_bytes = recovery.state.size(),
        .resumed = recovery.resumed ? 1 : 0,
        .repaired = recovery.repaired ? 1 : 0,
        .snapshot = recovery.snapshot.c_str(),
        .lost = recovery.lost.c_str(),
        .snapshot_ranks = recovery.snapshot_ranks,
    };
    return absl::OkStatus();
  });
}

int gpumemd_run_pool(gpumemd_run* run, gpumemd_pool** pool) {
  return Guard([&] {
    RETURN_IF_ERROR(CheckLive(run));
    REQUIRE(pool);
    *pool = new gpumemd_pool{run->run.pool()};
    return absl::OkStatus();
  });
}

int gpumemd_run_optimizer(gpumemd_run* run, uint32_t index,
                          gpumemd_optimizer** optimizer) {
  return Guard([&] {
    RETURN_IF_ERROR(CheckLive(run));
    REQUIRE(optimizer);
    if (index >= run->optimizer_count) {
      return absl::InvalidArgumentError("index must be below optimizer_count");
    }
    *optimizer = new gpumemd_optimizer{run->run.optimizer(index)};
    return absl::OkStatus();
  });
}

int gpumemd_run_begin(gpumemd_run* run, const char* state, uint64_t bytes,
                      void* stream) {
  return Guard([&] {
    REQUIRE(run);
    REQUIRE_ARRAY(state, bytes);
    return run->run.Begin({state, bytes}, AsStream(stream));
  });
}

int gpumemd_run_update_loss_scale(gpumemd_run* run, gpumemd_loss_scale* state,
                                  const gpumemd_loss_scale_options* options) {
  return Guard([&] {
    REQUIRE(run);
    REQUIRE(options);
    return run->run.UpdateLossScale(
        reinterpret_cast<gpumemd::LossScale*>(state),
        gpumemd::capi::ToLossScaleOptions(*options));
  });
}

int gpumemd_run_commit(gpumemd_run* run, const char* state, uint64_t bytes,
                       void* stream) {
  return Guard([&] {
    REQUIRE(run);
    REQUIRE_ARRAY(state, bytes);
    return run->run.Commit({state, bytes}, AsStream(stream));
  });
}

int gpumemd_run_clear_gradients(gpumemd_run* run, void* stream) {
  return Guard([&] {
    REQUIRE(run);
    return run->run.ClearGradients(AsStream(stream));
  });
}

int gpumemd_run_close(gpumemd_run* run, void* stream) {
  return End(run, &gpumemd::Run::Close, stream);
}

int gpumemd_run_finish(gpumemd_run* run, void* stream) {
  return End(run, &gpumemd::Run::Finish, stream);
}

int gpumemd_poison_runs(const char* device) {
  return Guard([&]() -> absl::Status {
    REQUIRE(device);
    ASSIGN_OR_RETURN(const auto parsed, gpumemd::Device::Parse(device));
    gpumemd::PoisonRuns(parsed);
    return absl::OkStatus();
  });
}
