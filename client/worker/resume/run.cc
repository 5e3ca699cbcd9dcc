#include "gpumemd/run.h"

#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/worker/optimizer/describe.h"
#include "client/worker/resume/job_pool.h"
#include "client/worker/resume/manifest.h"
#include "client/worker/resume/transactor.h"
#include "platform/status_macros.h"
#include "platform/text.h"

namespace gpumemd {

class Run::Impl {
 public:
  absl::Status Open(Client& client, std::string_view name, Device device,
                    const RunSpec& spec, const RunOptions& options) {
    RETURN_IF_ERROR(CheckRunSpec(spec));
    if (options.group != nullptr && options.group->device() != device) {
      return absl::InvalidArgumentError(
          "its group is on another device; use one device for both");
    }
    Ranks ranks(options.group);
    const std::string manifest = WriteManifest(spec, ranks.size());
    // What needs no lease comes first, so that a standby has it ready.
    ASSIGN_OR_RETURN(auto backends, Transactor::Backends::Create(
                                        device, spec.optimizers.size()));
    ASSIGN_OR_RETURN(JobPool job, JobPool::Open(client, name, device, options));
    absl::Status status = Attach(job, spec, manifest, std::move(backends),
                                 std::move(ranks), options.stream);
    if (!status.ok()) job.DeleteIfEmpty();
    return status;
  }

  absl::Status Commit(std::string_view state, Stream stream) {
    if (state.size() > kMaxStateBytes) {
      return absl::InvalidArgumentError(
          absl::StrCat("the state of a commit has ", state.size(),
                       " bytes, and the limit is ", kMaxStateBytes,
                       "; keep large tensors as buffers"));
    }
    RETURN_IF_ERROR(transactor->RefuseCapture(stream));
    absl::Status status = transactor->Commit(sequence + 1, state, stream);
    if (!status.ok()) {
      unusable = absl::FailedPreconditionError(
          absl::StrCat("an earlier commit failed (", status.message(),
                       "); resume the job in a new process"));
      return status;
    }
    ++sequence;
    return absl::OkStatus();
  }

  absl::Status End(bool delete_pool, Stream stream) {
    RETURN_IF_ERROR(unusable);
    if (transactor->HasStagedWork()) {
      return absl::FailedPreconditionError(
          "an update is staged and would be lost; commit it before ending the "
          "run");
    }
    RETURN_IF_ERROR(transactor->Store(&Control::attached_at, 0, stream));
    RETURN_IF_ERROR(transactor->Synchronize(stream));
    if (delete_pool) RETURN_IF_ERROR(transactor->pool().Delete());
    claim.reset();
    transactor.reset();
    unusable = absl::FailedPreconditionError(
        "the run has ended; resume the job again to go on");
    return absl::OkStatus();
  }

  std::unique_ptr<Transactor> transactor;
  WriterClaim claim;
  Recovery recovery;
  uint64_t sequence = 0;  // Of the last commit queued.
  absl::Status unusable;

 private:
  absl::Status Attach(JobPool& job, const RunSpec& spec,
                      const std::string& manifest,
                      Transactor::Backends backends, Ranks ranks,
                      Stream stream) {
    Backend& backend = *backends.run;
    ASSIGN_OR_RETURN(const Control found, job.ReadControl(backend, stream));
    ASSIGN_OR_RETURN(sequence, ranks.AgreeOnRecovery(backend, found, stream));
    if (sequence == 0) {
      RETURN_IF_ERROR(job.Reset());  // A first start may have been cut short.
    } else {
      ASSIGN_OR_RETURN(const auto stored, job.ReadManifest(backend, stream));
      RETURN_IF_ERROR(CompareManifests(stored, manifest));
    }
    ASSIGN_OR_RETURN(RunLayout layout,
                     MapRun(job.pool(), spec, manifest.size()));
    ASSIGN_OR_RETURN(claim, ClaimWriter(layout.control));
    ASSIGN_OR_RETURN(
        transactor,
        Transactor::Create(job.pool(), std::move(layout), std::move(backends),
                           std::move(ranks), stream));
    if (sequence == 0) {
      RETURN_IF_ERROR(
          backend.Write(transactor->layout().manifest, manifest, stream));
      RETURN_IF_ERROR(transactor->Store(&Control::format, kRunFormat, stream));
      RETURN_IF_ERROR(transactor->Store(&Control::attached_at, 1, stream));
    } else {
      RETURN_IF_ERROR(Recover(backend, spec, found, stream));
    }
    return transactor->Synchronize(stream);
  }

  absl::Status Recover(Backend& backend, const RunSpec& spec,
                       const Control& found, Stream stream) {
    ASSIGN_OR_RETURN(
        Record record,
        ReadRecord(backend, spec, sequence,
                   transactor->layout().records[sequence % 2], stream));
    uint64_t deaths = found.attached_at != 0 ? 1 : 0;
    if (found.attached_at == sequence) deaths += found.deaths;
    RETURN_IF_ERROR(transactor->Store(&Control::deaths, deaths, stream));
    RETURN_IF_ERROR(transactor->Store(&Control::attached_at, sequence, stream));
    RETURN_IF_ERROR(transactor->Recover(found, record, stream));
    recovery = {.resumed = true,
                .repaired = found.committed < sequence,
                .deaths = deaths,
                .age = absl::Now() - record.time,
                .state = std::move(record.state)};
    return absl::OkStatus();
  }
};

absl::StatusOr<Run> Run::Resume(Client& client, std::string_view name,
                                Device device, const RunSpec& spec,
                                const RunOptions& options) {
  auto impl = std::make_unique<Impl>();
  const absl::Status status = impl->Open(client, name, device, spec, options);
  if (status.ok()) return Run(std::move(impl));
  absl::Status explained(
      status.code(),
      absl::StrCat("cannot resume ", Quote(name), ": ", status.message(),
                   absl::IsDataLoss(status)
                       ? ". No whole step can be restored: pass `fresh` to "
                         "start over, and load a checkpoint if you have one"
                       : ""));
  status.ForEachPayload([&](absl::string_view url, const absl::Cord& payload) {
    explained.SetPayload(url, payload);
  });
  return explained;
}

Run::Run(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
Run::Run(Run&&) noexcept = default;
Run& Run::operator=(Run&&) noexcept = default;
Run::~Run() = default;

const Recovery& Run::recovery() const { return impl_->recovery; }

uint64_t Run::step() const {
  return impl_->sequence == 0 ? 0 : impl_->sequence - 1;
}

Pool Run::pool() const { return impl_->transactor->pool(); }

Tensor Run::weight(size_t index) const {
  return impl_->transactor->layout().weights[index];
}

Tensor Run::buffer(size_t index) const {
  return impl_->transactor->layout().buffers[index];
}

FusedOptimizer Run::optimizer(size_t index) const {
  return FusedOptimizer(impl_->transactor->optimizer(index));
}

absl::Status Run::Begin(std::string_view state, Stream stream) {
  RETURN_IF_ERROR(impl_->unusable);
  if (impl_->sequence != 0) {
    return absl::FailedPreconditionError(
        "the job has begun already; call Begin only if it was not resumed");
  }
  if (impl_->transactor->HasStagedWork()) {
    return absl::FailedPreconditionError(
        "an update was staged before Begin; call Begin first");
  }
  return impl_->Commit(state, stream);
}

absl::Status Run::UpdateLossScale(LossScale* state,
                                  const LossScaleOptions& options) {
  RETURN_IF_ERROR(impl_->unusable);
  ASSIGN_OR_RETURN(kernels::LossScale * on_device, Describe(state));
  ASSIGN_OR_RETURN(const auto checked, Describe(options));
  impl_->transactor->StageLossScale(on_device, checked);
  return absl::OkStatus();
}

absl::Status Run::Commit(std::string_view state, Stream stream) {
  RETURN_IF_ERROR(impl_->unusable);
  if (impl_->sequence == 0) {
    return absl::FailedPreconditionError(
        "the job is new; write its weights and call Begin before any commit");
  }
  return impl_->Commit(state, stream);
}

absl::Status Run::ClearGradients(Stream stream) {
  RETURN_IF_ERROR(impl_->unusable);
  if (impl_->transactor->HasStagedWork()) {
    return absl::FailedPreconditionError(
        "a staged step needs the gradients; clear them after the commit");
  }
  return impl_->transactor->ClearGradients(stream);
}

absl::Status Run::Close(Stream stream) { return impl_->End(false, stream); }

absl::Status Run::Finish(Stream stream) { return impl_->End(true, stream); }

}  // namespace gpumemd
