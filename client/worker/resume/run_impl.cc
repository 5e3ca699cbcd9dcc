#include "client/worker/resume/run_impl.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/worker/resume/strays.h"
#include "client/worker/snapshot/fallback.h"
#include "platform/status_macros.h"

namespace gpumemd {
namespace {

absl::Status RequireSameFresh(const Ranks& ranks, bool fresh) {
  ASSIGN_OR_RETURN(const auto all, ranks.GatherBytes(fresh ? "1" : "0"));
  if (std::ranges::count(all, all[0]) == std::ssize(all))
    return absl::OkStatus();
  return absl::InvalidArgumentError(
      "only some ranks pass `fresh`; pass it on all or on none");
}

}  // namespace

struct Run::Impl::Opening {
  Device device;
  const RunOptions& options;
  snapshot::Fallback fallback;
  Transactor::Backends backends;
  std::optional<JobPool> job;
  Control found = {};
  Record record;
};

absl::Status Run::Impl::Open(Device device, const RunSpec& spec,
                             const RunOptions& options) {
  manifest = {spec, ranks_.rank(), ranks_.size()};
  first_step = options.first_step;
  Opening opening = {device, options, {client_, name_, options, *this}};
  absl::Status status = ranks_.Agree(Lease(opening));
  if (status.ok()) status = RequireSameFresh(ranks_, options.fresh);
  if (status.ok()) status = Attach(opening);
  if (!status.ok() && opening.job) opening.job->DeleteIfEmpty();
  return status.ok() ? opening.fallback.Load() : status;
}

absl::Status Run::Impl::Lease(Opening& opening) {
  const Device device = opening.device;
  const RunOptions& options = opening.options;
  RETURN_IF_ERROR(CheckRunSpec(manifest.spec));
  if (options.group != nullptr && options.group->device() != device) {
    return absl::InvalidArgumentError(
        "its group is on another device; use one device for both");
  }
  // What needs no lease comes first, so that a standby has it ready.
  ASSIGN_OR_RETURN(
      opening.backends,
      Transactor::Backends::Create(device, manifest.spec.optimizers.size()));
  ASSIGN_OR_RETURN(opening.job, JobPool::Open(client_, name_, manifest.rank,
                                              manifest.ranks, device, options));
  if (options.fresh) return absl::OkStatus();
  ASSIGN_OR_RETURN(
      opening.found,
      ReadControl(opening.job->pool(), *opening.backends.run, options.stream));
  return absl::OkStatus();
}

// Changes nothing.
absl::Status Run::Impl::Inspect(Opening& opening) {
  ASSIGN_OR_RETURN(const auto controls, ranks_.Gather(opening.found));
  ASSIGN_OR_RETURN(sequence, CommitToRecover(controls));
  if (sequence == 0) return absl::OkStatus();
  Pool& pool = opening.job->pool();
  Backend& backend = *opening.backends.run;
  Stream stream = opening.options.stream;
  ASSIGN_OR_RETURN(const Manifest stored, ReadManifest(pool, backend, stream));
  RETURN_IF_ERROR(CompareManifests(stored, manifest));
  ASSIGN_OR_RETURN(const Tensor slot, pool.FindTensor(RecordTensor(sequence)));
  ASSIGN_OR_RETURN(opening.record,
                   ReadRecord(backend, manifest.spec, sequence, slot, stream));
  return absl::OkStatus();
}

absl::Status Run::Impl::MakeWay(Opening& opening, absl::Status loss) {
  ASSIGN_OR_RETURN(Strays strays, Strays::Find(client_, name_, ranks_));
  if (loss.ok() && !opening.options.fresh) {
    loss = strays.RequireBlank(opening.device, *opening.backends.run,
                               opening.options.stream);
  }
  if (!loss.ok()) {
    if (!absl::IsDataLoss(loss)) return loss;
    RETURN_IF_ERROR(opening.fallback.Approve(loss));
    recovery.lost = std::string(loss.message());
  }
  sequence = 0;
  return strays.Delete();
}

absl::Status Run::Impl::Attach(Opening& opening) {
  const RunOptions& options = opening.options;
  absl::Status found = ranks_.Agree(Inspect(opening));
  if (found.ok() && sequence != 0) {
    found = opening.fallback.RequireCurrent(
        opening.found.first_step + sequence - 1, opening.record.time);
  }
  if (!found.ok() && !absl::IsDataLoss(found)) return found;
  if (!found.ok() || sequence == 0) RETURN_IF_ERROR(MakeWay(opening, found));
  Backend& backend = *opening.backends.run;
  RETURN_IF_ERROR(ranks_.Agree(Map(opening)));
  ASSIGN_OR_RETURN(const uint64_t job, ranks_.Draw());
  RETURN_IF_ERROR(ranks_.Agree(transactor->Join(ranks_, options.stream)));
  absl::Status status =
      sequence == 0
          ? Start(job, backend, options.stream)
          : Recover(opening.found, std::move(opening.record), options.stream);
  if (status.ok()) status = transactor->Synchronize(options.stream);
  return ranks_.Agree(status);
}

absl::Status Run::Impl::Map(Opening& opening) {
  std::optional<uint64_t> manifest_bytes;
  if (sequence == 0) {
    RETURN_IF_ERROR(opening.job->Reset());
    manifest_bytes = WriteManifest(manifest).size();
  }
  Pool& pool = opening.job->pool();
  ASSIGN_OR_RETURN(RunLayout layout,
                   MapRun(pool, manifest.spec, manifest_bytes));
  ASSIGN_OR_RETURN(claim, ClaimWriter(layout.control));
  ASSIGN_OR_RETURN(transactor, Transactor::Create(pool, std::move(layout),
                                                  std::move(opening.backends),
                                                  opening.options.stream));
  return absl::OkStatus();
}

absl::Status Run::Impl::Start(uint64_t job, Backend& backend, Stream stream) {
  RETURN_IF_ERROR(backend.Write(transactor->layout().manifest,
                                WriteManifest(manifest), stream));
  RETURN_IF_ERROR(transactor->Store(&Control::format, kRunFormat, stream));
  RETURN_IF_ERROR(transactor->Store(&Control::job, job, stream));
  RETURN_IF_ERROR(transactor->Store(&Control::ranks, manifest.ranks, stream));
  return transactor->Store(&Control::attached_at, 1, stream);
}

absl::Status Run::Impl::Recover(const Control& found, Record record,
                                Stream stream) {
  const bool died = found.attached_at != 0 && found.attached_at != kFinishing;
  uint64_t deaths = died ? 1 : 0;
  if (found.attached_at == sequence) deaths += found.deaths;
  RETURN_IF_ERROR(transactor->Store(&Control::deaths, deaths, stream));
  RETURN_IF_ERROR(transactor->Store(&Control::attached_at, sequence, stream));
  RETURN_IF_ERROR(transactor->Recover(found, record, stream));
  first_step = found.first_step;
  recovery = {.resumed = true,
              .repaired = found.committed < sequence,
              .deaths = deaths,
              .age = absl::Now() - record.time,
              .state = std::move(record.state)};
  return absl::OkStatus();
}

absl::Status Run::Impl::Commit(std::string_view state, Stream stream) {
  if (state.size() > kMaxStateBytes) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the state of a commit has ", state.size(), " bytes, and the limit is ",
        kMaxStateBytes, "; keep large tensors as buffers"));
  }
  RETURN_IF_ERROR(transactor->RefuseCapture(stream));
  if (sequence == 0) {
    RETURN_IF_ERROR(
        transactor->Store(&Control::first_step, first_step, stream));
  }
  transactor->pool().YieldToReaders();
  absl::Status status = transactor->Commit(sequence + 1, state, stream);
  if (!status.ok()) {
    unusable = absl::FailedPreconditionError(
        absl::StrCat("an earlier commit failed (", status.message(),
                     "); resume the job in a new process"));
    return status;
  }
  if (++sequence == 1 && after_begin) std::exchange(after_begin, nullptr)();
  return absl::OkStatus();
}

absl::Status Run::Impl::End(bool delete_pool, Stream stream) {
  RETURN_IF_ERROR(unusable);
  if (transactor->HasStagedWork()) {
    return absl::FailedPreconditionError(
        "an update is staged and would be lost; commit it before ending the "
        "run");
  }
  RETURN_IF_ERROR(transactor->Settle(stream));
  // The mark gives the job up, so none sets it while another may still save.
  // These calls wait for all.
  if (delete_pool) {
    ASSIGN_OR_RETURN(Strays strays, Strays::Find(client_, name_, ranks_));
    RETURN_IF_ERROR(strays.Delete());
  }
  RETURN_IF_ERROR(transactor->Store(&Control::attached_at,
                                    delete_pool ? kFinishing : 0, stream));
  RETURN_IF_ERROR(transactor->Synchronize(stream));
  if (delete_pool) {
    RETURN_IF_ERROR(ranks_.Agree(absl::OkStatus()));  // All have said so.
    RETURN_IF_ERROR(transactor->pool().Delete());
  }
  claim.reset();
  transactor.reset();
  ranks_ = Ranks(nullptr);
  unusable = absl::FailedPreconditionError(
      "the run has ended; resume the job again to go on");
  return absl::OkStatus();
}

}  // namespace gpumemd
