// snapshot::Writer, by which a job writes its own snapshots from a slot.

#include <unistd.h>

#include <atomic>
#include <exception>
#include <future>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/worker/checkpoint/draft.h"
#include "client/worker/checkpoint/job_file.h"
#include "client/worker/resume/run_impl.h"
#include "client/worker/resume/shared_base.h"
#include "client/worker/resume/start.h"
#include "gpumemd/snapshot.h"
#include "platform/errors.h"
#include "platform/status_macros.h"
#include "platform/text.h"

namespace gpumemd::snapshot {
namespace {

state::Lineage LineageOf(Run::Impl& run) {
  return run.job().journal->header()->LineageAt(run.job().name, run.step());
}

// Since this job started, another may have taken the path of its own snapshot.
absl::StatusOr<Draft> CreateDraft(Run::Impl& run, const std::string& path) {
  const RunOptions& options = run.job().options;
  if (!options.first_fallback_is_own || options.fallbacks.empty() ||
      options.fallbacks[0] != path) {
    return Draft::Create(path);
  }
  const absl::StatusOr<Reader> reader = Reader::Open(path);
  const auto file = reader.ok() ? OriginOf(*reader) : reader.status();
  if (IsForeignFile(path, file.status(), run.job().name)) {
    return absl::FailedPreconditionError(
        absl::StrCat("the file is not one that this job has written (",
                     file.status().message(), "); move it away"));
  }
  if (!file.ok() || resume::MayOverwrite(LineageOf(run), *file)) {
    return Draft::Create(path);
  }
  return absl::FailedPreconditionError(absl::StrCat(
      resume::Describe(
          {.where = "another run has written the file", .lineage = *file},
          absl::Now()),
      "; move it away, or give each job a path of its own"));
}

}  // namespace

class Writer::Impl {
 public:
  ~Impl() {
    cancelled_ = true;
    if (writing_.valid()) ranks_.Abort();
  }

  absl::Status Start(Run::Impl& run, const std::string& path, Staging staging) {
    if (writing_.valid()) Collect();
    retry_.reset();
    path_ = path;
    context_ = "cannot write a snapshot to " + Quote(path);
    outcome_ = MakeDraft(run, path);
    if (outcome_.ok()) Launch(run, staging == Staging::kHost);
    return WithContext(outcome_, context_);
  }

  absl::StatusOr<Info> Wait(absl::Duration timeout) {
    if (writing_.valid() && (timeout > absl::Hours(1000) ||
                             writing_.wait_for(absl::ToChronoNanoseconds(
                                 timeout)) == std::future_status::ready)) {
      Collect();
    }
    const bool spoilt = !writing_.valid() && retry_ != nullptr && Spoilt();
    if (const auto run = run_.lock(); spoilt && run != nullptr) {
      // A caller that only asks may yet commit. One that waits cannot, but its
      // tensors may be back as they were. Several ranks need not all be
      // waiting, so they cannot try that.
      if (timeout == absl::ZeroDuration()) return Describe(false);
      if (ranks_.size() == 1 && !std::exchange(tried_again_, true)) {
        Launch(**run, true);
        return Wait(timeout);
      }
    }
    RETURN_IF_ERROR(WithContext(outcome_, context_));
    return Describe(!writing_.valid());
  }

  bool inherited() const { return getpid() != process_; }

 private:
  using Copied = resume::Confirmer::Copied;

  // Waits for the background work, and takes its outcome.
  void Collect() {
    try {
      outcome_ = writing_.get();
    } catch (const std::exception& error) {
      outcome_ = absl::InternalError(error.what());
      ranks_.Abort();
    }
    if (const auto run = run_.lock(); run != nullptr && outcome_.ok()) {
      (*run)->NoteSnapshot(path_, origin_.step, committed_at_);
    }
  }

  Info Describe(bool done) const {
    return {.done = done,
            .written_bytes = written_,
            .total_bytes = total_,
            .step = origin_.step};
  }

  // Waits until the ranks know.
  bool Spoilt() const { return absl::IsAborted(copied_.get()); }

  absl::Status MakeDraft(Run::Impl& run, const std::string& path) {
    RETURN_IF_ERROR(run.CheckBegun());
    if (run_.lock() != run.token) {
      ASSIGN_OR_RETURN(ranks_, run.group().SideChannel());
      run_ = run.token;
    }
    tried_again_ = false;
    draft_.reset();
    const auto keep = [this](absl::StatusOr<Draft> draft) -> absl::Status {
      if (!draft.ok()) return draft.status();
      draft_.emplace(*std::move(draft));
      return absl::OkStatus();
    };
    const bool first = ranks_.rank() == 0;
    RETURN_IF_ERROR(
        ranks_.Agree(first ? keep(CreateDraft(run, path)) : absl::OkStatus()));
    ASSIGN_OR_RETURN(const auto ids,
                     ranks_.GatherBytes(first ? draft_->id() : ""));
    const absl::Status joined =
        ranks_.Agree(first ? absl::OkStatus()
                           : keep(Draft::Join(path, ids[0], ranks_.rank())));
    if (!joined.ok()) draft_.reset();
    return joined;
  }

  void Launch(Run::Impl& run, bool wait) {
    origin_ = LineageOf(run);
    outcome_ = absl::OkStatus();
    written_ = total_ = 0;
    std::promise<absl::Status> copied;
    copied_ = copied.get_future();
    writing_ =
        std::async(std::launch::async,
                   [this, slot = run.CopyLastCommit(wait),
                    shared = resume::SharedHomesOf(*run.committed_placement()),
                    copied = std::move(copied)]() mutable {
                     return Work(std::move(slot), shared, std::move(copied));
                   });
    // All ranks know by then whether the copy was spoilt, so all act alike.
    retry_ = std::make_shared<std::function<void()>>([this, &run] {
      if (!Spoilt()) return;
      if (writing_.valid()) Collect();
      Launch(run, true);
    });
    run.after_commit.push_back(retry_);
  }

  // The rest runs in the background.
  absl::Status Work(std::shared_future<Copied> future,
                    const resume::SharedHomes& shared,
                    std::promise<absl::Status> copied) {
    while (!cancelled_ && future.wait_for(std::chrono::milliseconds(50)) !=
                              std::future_status::ready) {
    }
    const Copied slot = cancelled_ ? absl::CancelledError("it was cancelled")
                                   : std::exchange(future, {}).get();
    absl::Status status = ranks_.Agree(slot.status());
    copied.set_value(status);
    if (absl::IsAborted(status)) return status;
    if (status.ok()) status = Write(**slot, shared);
    draft_.reset();
    return status;
  }

  absl::Status Write(checkpoint::Slot slot, const resume::SharedHomes& shared) {
    // The shared weights go from their pool straight to the file.
    Device source = Device::Host();
    for (size_t i = 0; i < shared.size(); ++i) {
      if (shared[i] == nullptr) continue;
      slot.data[i] = checkpoint::DataOf(shared[i]);
      if (source.is_host()) source = shared[i]->device();
    }
    RankImage own = RankImage::Of(slot, ranks_.size() > 1);
    ASSIGN_OR_RETURN(const auto all, ranks_.GatherBytes(own.Encode()));
    std::vector<RankImage> images(all.size());
    for (int rank = 0; rank < ranks_.size(); ++rank) {
      if (rank == ranks_.rank()) continue;
      ASSIGN_OR_RETURN(images[rank], RankImage::Decode(all[rank]));
    }
    images[ranks_.rank()] = std::move(own);
    committed_at_ = slot.commit.time;
    ASSIGN_OR_RETURN(const JobPlan plan,
                     PlanJobFile(images, origin_, draft_->id()));

    const Progress waiting = [this](uint64_t, uint64_t) { return !cancelled_; };
    absl::Status status = draft_->Reserve(plan.layout, ranks_.size(), waiting);
    if (status.ok()) {
      Lanes lanes = Draft::LanesFor(source);
      status = draft_->Write(plan.layout, plan.pieces[ranks_.rank()], lanes,
                             [this](uint64_t done, uint64_t total) {
                               written_ = done;
                               total_ = total;
                               return !cancelled_;
                             });
    }
    if (status.ok() && !slot.Unchanged()) {
      status = absl::CancelledError("a later run has overwritten that step");
    }
    RETURN_IF_ERROR(draft_->Finish(plan.layout, plan.header, ranks_.size(),
                                   status, waiting));
    written_ = total_ = plan.layout.file_bytes();
    return absl::OkStatus();
  }

  const pid_t process_ = getpid();
  std::weak_ptr<Run::Impl*> run_;
  resume::Ranks ranks_;
  std::optional<Draft> draft_;
  std::string path_;
  state::Lineage origin_;
  absl::Time committed_at_;
  std::string context_ = "there is nothing to wait for";
  absl::Status outcome_ = absl::FailedPreconditionError("start a snapshot");
  std::shared_future<absl::Status> copied_;
  std::shared_ptr<std::function<void()>> retry_;
  bool tried_again_ = false;
  std::atomic<uint64_t> written_ = 0;
  std::atomic<uint64_t> total_ = 0;
  std::atomic<bool> cancelled_ = false;
  // Last, since its destructor waits for the thread that uses the others.
  std::future<absl::Status> writing_;
};

Writer::Writer() : impl_(std::make_unique<Impl>()) {}
Writer::Writer(Writer&&) noexcept = default;

Writer::~Writer() {
  // A forked child lacks the thread, and must leave the parent's draft alone.
  if (impl_ != nullptr && impl_->inherited()) std::ignore = impl_.release();
}

absl::Status Writer::Start(Run& run, const std::string& path, Staging staging,
                           Stream /*stream*/) {
  return impl_->Start(run.impl(), path, staging);
}

absl::StatusOr<Info> Writer::Wait(absl::Duration timeout) {
  return impl_->Wait(timeout);
}

}  // namespace gpumemd::snapshot
