#include "client/worker/snapshot/job_view.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/worker/resume/job_pool.h"
#include "client/worker/resume/repair.h"
#include "client/worker/snapshot/parallel.h"
#include "platform/errors.h"
#include "platform/status_macros.h"
#include "platform/text.h"

namespace gpumemd::snapshot {
namespace {

// The most that a reader who is stopped costs the trainer.
constexpr absl::Duration kPause = absl::Seconds(30);
// A commit that takes longer may have lost its process.
constexpr absl::Duration kSuspicion = absl::Milliseconds(200);

bool AllAt(std::span<const Control> ranks, uint64_t sequence) {
  return std::ranges::all_of(ranks, [sequence](const Control& rank) {
    return rank.decided == sequence && rank.committed == sequence;
  });
}

}  // namespace

absl::StatusOr<Pool> OpenToRead(Client& client, std::string_view name,
                                const std::string& owner) {
  const PoolOptions options = {.read_only = true, .owner = owner};
  absl::StatusOr<Pool> pool = client.OpenPool(name, Device::Host(), options);
  if (pool.ok()) return pool;
  ErrorDetail detail = DetailOf(pool.status());
  if (detail.reason != "POOL_ON_OTHER_DEVICE") return pool;
  ASSIGN_OR_RETURN(const Device device,
                   Device::Parse(detail.variables["device"]));
  return client.OpenPool(name, device, options);
}

absl::StatusOr<JobView> JobView::Open(Client& client, Pool first,
                                      const ReadOptions& options) {
  JobView view(client, options);
  const std::string name = first.name();
  RETURN_IF_ERROR(view.Add(std::move(first)));
  const int ranks = view.ranks_[0].manifest.ranks;
  for (int rank = 1; rank < ranks; ++rank) {
    auto pool = OpenToRead(client, RankPoolName(name, rank), options.owner);
    if (absl::IsNotFound(pool.status())) {
      return absl::NotFoundError(absl::StrCat(
          "rank ", rank, " of ", ranks,
          " has no pool on this node; a job that spans nodes must write its "
          "own snapshots, with run.snapshot or a period"));
    }
    RETURN_IF_ERROR(pool.status());
    RETURN_IF_ERROR(view.Add(*std::move(pool)));
  }
  return view;
}

absl::Status JobView::Add(Pool pool) {
  Rank rank = {std::move(pool)};
  ASSIGN_OR_RETURN(rank.backend, Backend::Create(rank.pool.device()));
  ASSIGN_OR_RETURN(const Control control,
                   ReadControl(rank.pool, *rank.backend, nullptr));
  if (std::max(control.prepared, control.decided) == 0) {
    return absl::FailedPreconditionError(
        "pool " + Quote(rank.pool.name()) +
        " holds no step of a job; wait until the job has started");
  }
  ASSIGN_OR_RETURN(rank.manifest,
                   ReadManifest(rank.pool, *rank.backend, nullptr));
  if (ranks_.empty()) job_ = control.job;
  if (rank.manifest.rank != std::ssize(ranks_) || control.job != job_) {
    return absl::FailedPreconditionError(absl::StrCat(
        "pool ", Quote(rank.pool.name()), " is rank ", rank.manifest.rank,
        ranks_.empty() ? " of a job; give the job's name"
                       : " of another job; start this one again"));
  }
  ASSIGN_OR_RETURN(rank.layout, MapRun(rank.pool, rank.manifest.spec));
  ranks_.push_back(std::move(rank));
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Control>> JobView::ReadControls() {
  std::vector<Control> controls(ranks_.size());
  for (size_t i = 0; i < ranks_.size(); ++i) {
    RETURN_IF_ERROR(ranks_[i].backend->Read(
        &controls[i], ranks_[i].layout.control, sizeof(Control), nullptr));
  }
  return controls;
}

absl::Status JobView::Repair() {
  std::vector<Pool> pools;
  for (const Rank& rank : ranks_) {
    ASSIGN_OR_RETURN(Pool pool,
                     client_.OpenPool(rank.pool.name(), rank.pool.device(),
                                      {.owner = options_.owner}));
    pools.push_back(std::move(pool));
  }
  RETURN_IF_ERROR(RepairJob(pools).status());
  repaired_ = true;
  return absl::OkStatus();
}

absl::StatusOr<uint64_t> JobView::AtWholeStep(
    absl::FunctionRef<absl::Status(uint64_t)> copy) {
  // No rank can decide a commit without rank 0. Another tenant may not ask.
  Pool& leader = ranks_[0].pool;
  leader.PauseWriter(kPause).IgnoreError();
  const absl::Cleanup go_on = [&] {
    leader.PauseWriter(absl::ZeroDuration()).IgnoreError();
  };
  const absl::Time deadline = absl::Now() + options_.timeout;
  absl::Time next_check = absl::Now() + kSuspicion;
  absl::Status obstacle;
  while (true) {
    ASSIGN_OR_RETURN(const auto before, ReadControls());
    const uint64_t sequence = before[0].decided;
    const bool whole = sequence != 0 && AllAt(before, sequence);
    if (whole) {
      const absl::Status copied = copy(sequence);
      ASSIGN_OR_RETURN(const auto after, ReadControls());
      if (AllAt(after, sequence)) {
        RETURN_IF_ERROR(copied);
        return before[0].first_step + sequence - 1;
      }
    } else {
      absl::SleepFor(absl::Microseconds(200));
    }
    if (absl::Now() < next_check) continue;
    next_check = absl::Now() + kSuspicion;
    RETURN_IF_ERROR(Report(options_.progress, 0, 0));
    // Again, for a successor or a restarted daemon.
    leader.PauseWriter(kPause).IgnoreError();
    obstacle = whole ? absl::FailedPreconditionError(
                           "its steps are shorter than a copy, and only its "
                           "own tenant can make it wait")
                     : Repair();
    if (obstacle.ok()) continue;
    if (!absl::IsFailedPrecondition(obstacle) &&
        !absl::IsPermissionDenied(obstacle)) {
      return obstacle;
    }
    if (absl::Now() > deadline) {
      return absl::DeadlineExceededError(absl::StrCat(
          "it was at no whole step for ",
          absl::FormatDuration(options_.timeout), ": ", obstacle.message()));
    }
  }
}

}  // namespace gpumemd::snapshot
