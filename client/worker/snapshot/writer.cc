#include <algorithm>
#include <atomic>
#include <future>
#include <utility>

#include "client/worker/resume/run_impl.h"
#include "client/worker/snapshot/draft.h"
#include "client/worker/snapshot/frozen.h"
#include "client/worker/snapshot/job_format.h"
#include "client/worker/snapshot/plan.h"
#include "gpumemd/snapshot.h"
#include "platform/errors.h"
#include "platform/status_macros.h"
#include "platform/text.h"

namespace gpumemd::snapshot {
namespace {

// One snapshot, as one rank sees it.
struct Task {
  std::optional<Pool> pool;  // Mapped until the copy is taken.
  std::optional<Draft> draft;
  Layout layout;
  std::vector<Piece> pieces;
  std::string state;
  uint64_t sequence = 0;
  int rank = 0;
  int ranks = 1;
};

// Collective. Leaves `task` this rank's pieces and a draft to write them to.
absl::Status Agree(Ranks& ranks, const std::string& path, Task& task) {
  std::vector<std::vector<Piece>> all(task.ranks);
  absl::Status status;
  if (task.rank == 0) {
    absl::StatusOr<Draft> draft = Draft::Create(path);
    if (status = draft.status(); status.ok()) {
      task.draft.emplace(*std::move(draft));
    }
  }
  RETURN_IF_ERROR(ranks.Agree(status));
  task.pieces.push_back(StatePiece(task.rank, task.state));
  if (ranks.group()) {
    ASSIGN_OR_RETURN(const auto ids, ranks.group()->AllGatherBytes(
                                         task.draft ? task.draft->id() : ""));
    ASSIGN_OR_RETURN(const auto lists,
                     ranks.group()->AllGatherBytes(EncodePieces(task.pieces)));
    for (int rank = 0; rank < task.ranks; ++rank) {
      ASSIGN_OR_RETURN(all[rank], DecodePieces(lists[rank]));
    }
    if (task.rank != 0) {
      absl::StatusOr<Draft> draft = Draft::Join(path, ids[0], task.rank);
      if (status = draft.status(); status.ok()) {
        task.draft.emplace(*std::move(draft));
      }
    }
    RETURN_IF_ERROR(ranks.Agree(status));
  }
  all[task.rank] = std::move(task.pieces);
  SeparateDiffering(all);
  ASSIGN_OR_RETURN(task.layout.tensors, ShareOut(all));
  task.pieces = std::move(all[task.rank]);
  std::erase_if(task.pieces, [&](const Piece& piece) {
    return piece.data == task.state.data();
  });
  return absl::OkStatus();
}

}  // namespace

class Writer::Impl {
 public:
  ~Impl() { cancelled_ = true; }

  absl::Status Start(Run& run, const std::string& path, Staging staging,
                     Stream stream) {
    if (writing_.valid()) writing_.get().IgnoreError();
    context_ = "cannot write a snapshot to " + Quote(path);
    outcome_ = Launch(run, path, staging, stream);
    if (!outcome_.ok() && frozen_) frozen_->FreeGpuMemory();
    return WithContext(outcome_, context_);
  }

  absl::StatusOr<Info> Wait(absl::Duration timeout) {
    if (writing_.valid() && (timeout > absl::Hours(1000) ||
                             writing_.wait_for(absl::ToChronoNanoseconds(
                                 timeout)) == std::future_status::ready)) {
      outcome_ = writing_.get();
      frozen_->FreeGpuMemory();
    }
    RETURN_IF_ERROR(WithContext(outcome_, context_));
    return Info{.done = !writing_.valid(),
                .written_bytes = written_,
                .total_bytes = total_,
                .step = step_,
                .staged_on_gpu = staged_on_gpu_};
  }

 private:
  absl::Status Launch(Run& run, const std::string& path, Staging staging,
                      Stream stream) {
    Run::Impl& job = run.impl();
    RETURN_IF_ERROR(job.unusable);
    if (job.sequence == 0) {
      return absl::FailedPreconditionError("the job is new; call Begin first");
    }
    Transactor& transactor = *job.transactor;
    RETURN_IF_ERROR(transactor.RefuseCapture(stream));
    const Record& record = transactor.last_record();
    auto task = std::make_unique<Task>(
        Task{.pool = transactor.pool(),
             .pieces = PiecesOf(job.manifest, transactor.layout(), &record),
             .state = record.state,
             .sequence = job.sequence,
             .rank = job.manifest.rank,
             .ranks = job.manifest.ranks});
    RETURN_IF_ERROR(job.ranks().Agree(Prepare(*task, transactor, stream)));
    RETURN_IF_ERROR(Agree(job.ranks(), path, *task));
    step_ = run.step();
    // All ranks lay out the same header.
    ASSIGN_OR_RETURN(const absl::Time time,
                     job.ranks().TimeOfFirst(record.time));
    task->layout.metadata =
        JobMetadata(job.manifest, {job.name(), step_, time}, task->draft->id());
    // Last, and not for the file: what the device had committed.
    task->pieces.push_back(Piece::Of({"", DType::kUInt64},
                                     &transactor.layout().control->committed));
    RETURN_IF_ERROR(job.ranks().Agree(Freeze(*task, staging, stream)));
    written_ = 0;
    total_ = FrozenBytes(frozen_->pieces());
    writing_ = std::async(
        std::launch::async, [this, task = std::move(task)]() mutable {
          const auto scope = frozen_->copier().SpareCaptures();
          const std::unique_ptr<Task> own = std::move(task);
          return Finish(*own);
        });
    return absl::OkStatus();
  }

  absl::Status Prepare(Task& task, Transactor& transactor, Stream stream) {
    if (!frozen_ || device_ != task.pool->device()) {
      frozen_.reset();
      device_ = task.pool->device();
      ASSIGN_OR_RETURN(frozen_, Frozen::Create(device_));
    }
    if (task.ranks == 1) return absl::OkStatus();
    // What each rank is to copy depends on how the last commit left them.
    RETURN_IF_ERROR(transactor.Synchronize(stream));
    return TakeDigests(task.pieces, frozen_->copier());
  }

  absl::Status Freeze(Task& task, Staging staging, Stream stream) {
    RETURN_IF_ERROR(frozen_->Reserve(FrozenBytes(task.pieces), staging));
    staged_on_gpu_ = !frozen_->place().is_host();
    if (!lanes_ || lanes_->device() != frozen_->place()) {
      lanes_ = Draft::LanesFor(frozen_->place());
    }
    RETURN_IF_ERROR(frozen_->copier().Follow(stream));
    RETURN_IF_ERROR(frozen_->Take(std::move(task.pieces)));
    return frozen_->copier().Precede(stream);
  }

  Progress Waiting() {
    return [this](uint64_t, uint64_t) { return !cancelled_; };
  }

  // These two run in the background.
  absl::Status Finish(Task& task) {
    const absl::StatusOr<std::string> header = Arrange(task.layout);
    absl::Status status = frozen_->copier().Wait();
    task.pool.reset();
    RETURN_IF_ERROR(header.status());
    if (status.ok()) status = Write(task);
    RETURN_IF_ERROR(task.draft->Finish(task.layout, *header, task.ranks, status,
                                       Waiting()));
    written_ = total_ = task.layout.file_bytes();
    return absl::OkStatus();
  }

  absl::Status Write(Task& task) {
    const std::span<const Piece> pieces = frozen_->pieces();
    uint64_t committed = 0;
    RETURN_IF_ERROR(Unpack(pieces.back(), 0,
                           {reinterpret_cast<char*>(&committed), 8},
                           frozen_->copier()));
    if (committed != task.sequence) {
      return absl::AbortedError("a rank was lost before that step was whole");
    }
    RETURN_IF_ERROR(task.draft->Reserve(task.layout, task.ranks, Waiting()));
    RETURN_IF_ERROR(task.draft->Write(
        task.layout, {{StatePiece(task.rank, task.state)}}, *lanes_, nullptr));
    return task.draft->Write(task.layout, pieces.first(pieces.size() - 1),
                             *lanes_, [this](uint64_t done, uint64_t total) {
                               written_ = done;
                               total_ = total;
                               return !cancelled_;
                             });
  }

  Device device_ = Device::Host();
  std::optional<Frozen> frozen_;
  std::optional<Lanes> lanes_;
  std::string context_ = "there is nothing to wait for";
  absl::Status outcome_ = absl::FailedPreconditionError("start a snapshot");
  uint64_t step_ = 0;
  bool staged_on_gpu_ = false;
  std::atomic<uint64_t> written_ = 0;
  std::atomic<uint64_t> total_ = 0;
  std::atomic<bool> cancelled_ = false;
  // Last, since its destructor waits for the thread that uses the others.
  std::future<absl::Status> writing_;
};

Writer::Writer() : impl_(std::make_unique<Impl>()) {}
Writer::Writer(Writer&&) noexcept = default;
Writer::~Writer() = default;

absl::Status Writer::Start(Run& run, const std::string& path, Staging staging,
                           Stream stream) {
  return impl_->Start(run, path, staging, stream);
}

absl::StatusOr<Info> Writer::Wait(absl::Duration timeout) {
  return impl_->Wait(timeout);
}

}  // namespace gpumemd::snapshot
