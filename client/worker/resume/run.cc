#include "gpumemd/run.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "client/worker/collectives/poison.h"
#include "client/worker/optimizer/describe.h"
#include "client/worker/resume/run_impl.h"
#include "platform/status_macros.h"
#include "platform/text.h"

namespace gpumemd {

absl::StatusOr<Run> Run::Resume(Client& client, std::string_view name,
                                Device device, const RunSpec& spec,
                                const RunOptions& options) {
  auto impl = std::make_unique<Impl>(client, name, options.group);
  const absl::Status status = impl->Open(device, spec, options);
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
  return impl_->first_step + (impl_->sequence == 0 ? 0 : impl_->sequence - 1);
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

void PoisonRuns(Device device) { Poison(device); }

}  // namespace gpumemd
