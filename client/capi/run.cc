#include "gpumemd/run.h"

#include <span>
#include <utility>

#include "client/capi/boundary.h"
#include "client/capi/optimizer.h"
#include "client/capi/run.h"
#include "client/worker/resume/checks.h"
#include "client/worker/resume/launch.h"
#include "client/worker/resume/run_impl.h"

using gpumemd::Run;
using gpumemd::capi::AsStream;
using gpumemd::capi::Guard;

namespace {

absl::StatusOr<gpumemd::RunOptions> ToOptions(
    const gpumemd_run_options* given,
    const gpumemd_run_more_options* given_more) {
  const gpumemd_run_options options =
      given != nullptr ? *given : gpumemd_run_options{};
  const gpumemd_run_more_options more =
      given_more != nullptr ? *given_more : gpumemd_run_more_options{};
  const auto text = [](const char* maybe) {
    return maybe != nullptr ? maybe : "";
  };
  constexpr uint32_t kKnown =
      GPUMEMD_RUN_FRESH | GPUMEMD_RUN_STANDBY |
      GPUMEMD_RUN_CHECKPOINT_IS_NAMED | GPUMEMD_RUN_KEEP_FIRST_STATE |
      GPUMEMD_RUN_FIRST_FALLBACK_IS_OWN | GPUMEMD_RUN_NO_HOST_COPIES;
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
      .copy_every = more.copy_every,
      .host_copies = (options.flags & GPUMEMD_RUN_NO_HOST_COPIES) == 0,
      .ttl = more.ttl_seconds == 0 ? absl::InfiniteDuration()
                                   : absl::Seconds(more.ttl_seconds),
      .go_back = more.go_back != nullptr
                     ? std::optional<std::string>(more.go_back)
                     : std::nullopt,
      .checkpoint_lineage = text(more.checkpoint_lineage),
      .fingerprint = text(more.fingerprint),
      .keep_first_state = (options.flags & GPUMEMD_RUN_KEEP_FIRST_STATE) != 0,
      .checkpoint_is_named =
          (options.flags & GPUMEMD_RUN_CHECKPOINT_IS_NAMED) != 0,
  };
}

using Opener = absl::FunctionRef<absl::StatusOr<Run>(
    gpumemd::Device, const gpumemd::RunOptions&)>;

int OpenRun(const gpumemd_client* client, const char* name, const char* device,
            const gpumemd_run_options* options,
            const gpumemd_run_more_options* more, gpumemd_run** run,
            Opener open) {
  return Guard([&]() -> absl::Status {
    REQUIRE(client);
    REQUIRE(name);
    REQUIRE(device);
    REQUIRE(run);
    ASSIGN_OR_RETURN(const auto parsed, gpumemd::Device::Parse(device));
    ASSIGN_OR_RETURN(const auto converted, ToOptions(options, more));
    ASSIGN_OR_RETURN(Run opened, open(parsed, converted));
    *run = new gpumemd_run{std::move(opened)};
    return absl::OkStatus();
  });
}

absl::Status CheckLive(const gpumemd_run* run) {
  REQUIRE(run);
  return run->run.impl().CheckAttached();
}

int GiveTensors(gpumemd_run* run, gpumemd::Tensor (Run::*find)(size_t) const,
                const uint64_t* indices, uint64_t count,
                gpumemd_tensor** tensors) {
  return Guard([&] {
    RETURN_IF_ERROR(CheckLive(run));
    REQUIRE_ARRAY(tensors, count);
    const auto index = [&](uint64_t i) { return indices ? indices[i] : i; };
    for (uint64_t i = 0; i < count; ++i) {
      if (index(i) < run->run.table().tensors.size()) continue;
      return absl::InvalidArgumentError("an index must be below tensor_count");
    }
    for (uint64_t i = 0; i < count; ++i) {
      tensors[i] = new gpumemd_tensor{(run->run.*find)(index(i))};
    }
    return absl::OkStatus();
  });
}

int64_t OrMinusOne(std::optional<uint64_t> step) {
  return step ? static_cast<int64_t>(*step) : -1;
}

}  // namespace

int gpumemd_launch_describe(const char* job, uint64_t* id, int32_t* restarted,
                            int32_t* repeated) {
  return Guard([&]() -> absl::Status {
    REQUIRE(job);
    REQUIRE(id);
    REQUIRE(restarted);
    REQUIRE(repeated);
    using gpumemd::resume::Launch;
    const Launch launch = gpumemd::resume::CurrentLaunch(job, "");
    *id = launch.kind == Launch::Kind::kPlain ? 0 : launch.id;
    *restarted = launch.restarted ? 1 : 0;
    *repeated = launch.repeated ? 1 : 0;
    return absl::OkStatus();
  });
}

int gpumemd_run_resume_table(gpumemd_client* client, const char* name,
                             const char* device,
                             const gpumemd_state_table* table,
                             const gpumemd_run_options* options,
                             const gpumemd_run_more_options* more,
                             gpumemd_run** run) {
  return OpenRun(
      client, name, device, options, more, run,
      [&](auto place, const auto& converted) -> absl::StatusOr<Run> {
        ASSIGN_OR_RETURN(const auto own, gpumemd::capi::ToStateTable(table));
        return Run::Resume(client->client, name, place, own, converted);
      });
}

int gpumemd_run_open(gpumemd_client* client, const char* name,
                     const char* device, const gpumemd_run_options* options,
                     const gpumemd_run_more_options* more, gpumemd_run** run) {
  return OpenRun(client, name, device, options, more, run,
                 [&](auto place, const auto& converted) {
                   return Run::Open(client->client, name, place, converted);
                 });
}

int gpumemd_run_resume(gpumemd_client* client, const char* name,
                       const char* device, const gpumemd_run_spec* spec,
                       const gpumemd_run_options* options, gpumemd_run** run) {
  return OpenRun(
      client, name, device, options, nullptr, run,
      [&](auto place, const auto& converted) -> absl::StatusOr<Run> {
        ASSIGN_OR_RETURN(const auto own, gpumemd::capi::ToRunSpec(spec));
        return Run::Resume(client->client, name, place, own, converted);
      });
}

int gpumemd_run_attach(gpumemd_run* run, const gpumemd_state_table* table,
                       void* stream) {
  return Guard([&]() -> absl::Status {
    REQUIRE(run);
    ASSIGN_OR_RETURN(auto own, gpumemd::capi::ToStateTable(table));
    return run->run.Attach(std::move(own), AsStream(stream));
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

int gpumemd_run_progress(gpumemd_run* run, int32_t wait,
                         gpumemd_run_progress_info* info) {
  return Guard([&]() -> absl::Status {
    REQUIRE(run);
    REQUIRE(info);
    ASSIGN_OR_RETURN(run->progress, run->run.Progress(wait != 0));
    const gpumemd::RunProgress& progress = run->progress;
    const gpumemd::Recovery& recovery = run->run.recovery();
    *info = {.usable_step = progress.usable_step,
             .copied_step = OrMinusOne(progress.copied_step),
             .copy_every = progress.copy_every,
             .diverged_at = OrMinusOne(progress.diverged_at),
             .divergence = progress.divergence.c_str(),
             .unprotected = progress.unprotected.c_str(),
             .steps_lost = recovery.steps_lost,
             .source = static_cast<int32_t>(recovery.source),
             .request = static_cast<int32_t>(recovery.request),
             .request_note = recovery.request_note.c_str()};
    return absl::OkStatus();
  });
}

int gpumemd_run_lineage(gpumemd_run* run, const char** lineage) {
  return Guard([&]() -> absl::Status {
    REQUIRE(run);
    REQUIRE(lineage);
    ASSIGN_OR_RETURN(run->lineage, run->run.lineage());
    *lineage = run->lineage.c_str();
    return absl::OkStatus();
  });
}

int gpumemd_run_set_table(gpumemd_run* run, const gpumemd_state_table* table) {
  return Guard([&]() -> absl::Status {
    REQUIRE(run);
    ASSIGN_OR_RETURN(auto own, gpumemd::capi::ToStateTable(table));
    return run->run.SetTable(std::move(own));
  });
}

int gpumemd_run_set_data(gpumemd_run* run, void* const* data, uint64_t count) {
  return Guard([&] {
    REQUIRE(run);
    REQUIRE_ARRAY(data, count);
    return run->run.SetData({data, count});
  });
}

int gpumemd_run_tensors(gpumemd_run* run, const uint64_t* indices,
                        uint64_t count, gpumemd_tensor** tensors) {
  return GiveTensors(run, &Run::tensor, indices, count, tensors);
}

int gpumemd_run_storages(gpumemd_run* run, const uint64_t* indices,
                         uint64_t count, gpumemd_tensor** storages) {
  return GiveTensors(run, &Run::storage, indices, count, storages);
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
    const auto& spec_job = run->run.impl().spec_job;
    if (spec_job == nullptr || index >= spec_job->optimizers().size()) {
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

int gpumemd_run_before_update(gpumemd_run* run, void* stream) {
  return Guard([&] {
    REQUIRE(run);
    return run->run.BeforeUpdate(AsStream(stream));
  });
}

int gpumemd_run_protect(gpumemd_run* run) {
  return Guard([&] {
    REQUIRE(run);
    return run->run.Protect();
  });
}

int gpumemd_run_close(gpumemd_run* run, void* stream) {
  return Guard([&] {
    REQUIRE(run);
    return run->run.Close(AsStream(stream));
  });
}

int gpumemd_run_finish(gpumemd_run* run, void* stream) {
  return Guard([&] {
    REQUIRE(run);
    return run->run.Finish(AsStream(stream));
  });
}

int gpumemd_poison_runs(const char* device) {
  return Guard([&]() -> absl::Status {
    REQUIRE(device);
    ASSIGN_OR_RETURN(const auto parsed, gpumemd::Device::Parse(device));
    gpumemd::PoisonRuns(parsed);
    return absl::OkStatus();
  });
}

void gpumemd_private_disable_checks(uint32_t checks) {
  gpumemd::resume::disabled_checks = checks;
}
