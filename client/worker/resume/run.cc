#include "gpumemd/run.h"

#include <set>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/worker/collectives/poison.h"
#include "client/worker/resume/run_impl.h"
#include "platform/status_macros.h"
#include "platform/text.h"

namespace gpumemd {
namespace {

absl::Status CannotResume(std::string_view name, const absl::Status& status) {
  if (status.ok()) return status;
  absl::Status explained(
      status.code(),
      absl::StrCat("cannot resume ", Quote(name), ": ", status.message(),
                   // A conflict has a list of the ways on.
                   absl::IsDataLoss(status) &&
                           !absl::StrContains(status.message(), "`fresh")
                       ? ". No whole step can be restored: pass `fresh` to "
                         "start over, and load a checkpoint if you have one"
                       : ""));
  status.ForEachPayload([&](absl::string_view url, const absl::Cord& payload) {
    explained.SetPayload(url, payload);
  });
  return explained;
}

// Checks `table` against the pools', and adds the tensors that only those have.
absl::Status Complete(Run::Impl& run, StateTable& table) {
  ASSIGN_OR_RETURN(const auto checked, state::Table::Create(table));
  if (!run.recovery().resumed) return absl::OkStatus();
  RETURN_IF_ERROR(
      state::CompareTables(run.table(), *checked, run.found_format1()));
  std::set<std::string> given;
  for (const StateTensor& tensor : table.tensors)
    given.insert(tensor.spec.name);
  for (const StateTensor& tensor : run.table().tensors()) {
    if (given.contains(tensor.spec.name)) continue;
    if (run.spec_job != nullptr) {
      return absl::FailedPreconditionError(
          Quote(tensor.spec.name) +
          " is now absent. Its state is untouched: undo the change, use "
          "another "
          "name, or pass `fresh` to start over");
    }
    table.tensors.push_back(tensor);
  }
  return absl::OkStatus();
}

absl::Status CompleteAndAttach(Run::Impl& run, StateTable table) {
  RETURN_IF_ERROR(run.job().ranks.Agree(Complete(run, table)));
  return run.Attach(std::move(table), run.last_stream());
}

absl::Status AttachSpec(Run::Impl& run, const RunSpec& spec) {
  const resume::Ranks& ranks = run.job().ranks;
  const bool is_new = run.recovery().source == RunSource::kNone;
  auto made = resume::SpecJob::Create(spec, run.job().device,
                                      is_new ? nullptr : &run.table(),
                                      run.last_stream());
  RETURN_IF_ERROR(ranks.Agree(made.status()));
  run.spec_job = *std::move(made);
  RETURN_IF_ERROR(CompleteAndAttach(run, run.spec_job->Table()));
  return ranks.Agree(
      run.spec_job->MakeOptimizers(run.placement(), run.last_stream()));
}

}  // namespace

absl::StatusOr<Run> Run::Open(Client& client, std::string_view name,
                              Device device, const RunOptions& options) {
  auto impl = std::make_unique<Impl>(client, name, device, options);
  RETURN_IF_ERROR(CannotResume(name, impl->Open()));
  return Run(std::move(impl));
}

absl::Status Run::Attach(StateTable table, Stream stream) {
  return CannotResume(impl_->job().name,
                      impl_->Attach(std::move(table), stream));
}

absl::StatusOr<Run> Run::Resume(Client& client, std::string_view name,
                                Device device, const StateTable& table,
                                const RunOptions& options) {
  ASSIGN_OR_RETURN(Run run, Open(client, name, device, options));
  RETURN_IF_ERROR(CannotResume(name, CompleteAndAttach(run.impl(), table)));
  return run;
}

absl::StatusOr<Run> Run::Resume(Client& client, std::string_view name,
                                Device device, const RunSpec& spec,
                                const RunOptions& options) {
  ASSIGN_OR_RETURN(Run run, Open(client, name, device, options));
  RETURN_IF_ERROR(CannotResume(name, AttachSpec(run.impl(), spec)));
  return run;
}

Run::Run(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
Run::Run(Run&&) noexcept = default;

Run& Run::operator=(Run&& other) noexcept {
  const Run replaced(std::exchange(impl_, std::move(other.impl_)));
  return *this;
}

Run::~Run() {
  // A forked child has none of its threads, and must not touch its pools.
  if (impl_ != nullptr && impl_->inherited()) std::ignore = impl_.release();
}

const Recovery& Run::recovery() const { return impl_->recovery(); }
uint64_t Run::step() const { return impl_->step(); }
const StateTable& Run::table() const { return impl_->table().given(); }
absl::StatusOr<std::string> Run::lineage() const {
  RETURN_IF_ERROR(impl_->CheckAttached());
  ASSIGN_OR_RETURN(const RunProgress progress, impl_->Progress(/*wait=*/true));
  const resume::Job& job = impl_->job();
  state::Lineage lineage = job.journal->header()->LineageAt(job.name, step());
  lineage.time = absl::Now();
  lineage.diverged = !progress.divergence.empty();
  return Encode(lineage);
}

Pool Run::pool() const { return impl_->job().pools->live(); }

Tensor Run::tensor(size_t index) const {
  return impl_->placement().TensorAt(index);
}

Tensor Run::storage(size_t index) const {
  return impl_->placement().StorageAt(index);
}

Tensor Run::weight(size_t index) const { return tensor(index); }
Tensor Run::buffer(size_t index) const {
  return impl_->spec_job->buffer(index);
}

FusedOptimizer Run::optimizer(size_t index) const {
  return impl_->spec_job->optimizers()[index];
}

absl::Status Run::SetTable(StateTable table) {
  if (impl_->spec_job != nullptr) {
    return absl::FailedPreconditionError(
        "a RunSpec fixes the table; give Resume a StateTable instead");
  }
  return impl_->SetTable(std::move(table));
}

absl::Status Run::SetData(std::span<void* const> data) {
  return impl_->SetData(data);
}

absl::Status Run::Begin(std::string_view state, Stream stream) {
  return impl_->Begin(state, stream);
}

absl::Status Run::BeforeUpdate(Stream stream) {
  return impl_->BeforeUpdate(stream);
}

absl::Status Run::UpdateLossScale(LossScale* state,
                                  const LossScaleOptions& options) {
  RETURN_IF_ERROR(impl_->CheckAttached());
  return gpumemd::UpdateLossScale(impl_->job().device, state, options,
                                  impl_->last_stream());
}

absl::Status Run::Commit(std::string_view state, Stream stream) {
  return impl_->Commit(state, stream);
}

absl::StatusOr<RunProgress> Run::Progress(bool wait) {
  return impl_->Progress(wait);
}

absl::Status Run::Protect() { return impl_->Protect(); }
absl::Status Run::Close(Stream stream) { return impl_->End(false, stream); }
absl::Status Run::Finish(Stream stream) { return impl_->End(true, stream); }

void PoisonRuns(Device device) { Poison(device); }

}  // namespace gpumemd
