#include "client/worker/resume/confirmer.h"

#include <algorithm>
#include <exception>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/memory/custody.h"
#include "client/worker/checkpoint/parallel.h"
#include "client/worker/resume/checks.h"
#include "platform/errors.h"
#include "platform/status_macros.h"

namespace gpumemd::resume {
namespace {

using checkpoint::Blob;
using checkpoint::Journal;

// How many commits a copy is put off for when a rank cannot make it.
constexpr uint64_t kPostponement = 4;
// How often a wait for a copy looks whether the device still has work.
constexpr std::chrono::microseconds kStallPoll(250);

absl::Status Unconfirmed(const std::string& cause) {
  return absl::UnavailableError(
      "the ranks could not confirm a commit: " + cause +
      ". No later step counts; restart them all");
}

}  // namespace

Confirmer::Confirmer(Journal& journal, checkpoint::Slots& slots, Ranks ranks,
                     Options options)
    : journal_(journal),
      slots_(slots),
      ranks_(std::move(ranks)),
      options_(std::move(options)),
      last_usable_(options_.found),
      planned_at_(absl::Now()) {
  if (ranks_.size() > 1) poison_ = ExposeToPoison(options_.device, &aborted_);
  progress_.copy_every = std::max<uint64_t>(options_.copy_every, 1);
  progress_.diverged_at = options_.diverged_at;
  if (last_usable_ == nullptr) return;
  submitted_ = planned_sequence_ = last_usable_->commit.id.sequence;
  next_copy_ = submitted_ + progress_.copy_every;
  progress_.usable_step = last_usable_->commit.step;
}

absl::StatusOr<std::unique_ptr<Confirmer>> Confirmer::Create(
    Journal& journal, checkpoint::Slots& slots, Ranks ranks, Options options) {
  ASSIGN_OR_RETURN(auto probe, snapshot::Copier::Create(options.device));
  std::unique_ptr<Confirmer> confirmer(
      new Confirmer(journal, slots, std::move(ranks), std::move(options)));
  confirmer->probe_ = std::move(probe);
  return confirmer;
}

Confirmer::~Confirmer() {
  preparing_stopped_ = true;
  std::unique_lock lock(mutex_);
  if (changed_.wait_for(lock, std::chrono::seconds(2),
                        [this] { return rounds_left_ == 0; })) {
    return;
  }
  lock.unlock();
  stopping_ = true;
  ranks_.Abort();
}

absl::Status Confirmer::status() {
  const std::lock_guard lock(mutex_);
  return failure_;
}

RunProgress Confirmer::progress() {
  const std::lock_guard lock(mutex_);
  return progress_;
}

void Confirmer::Fail(const absl::Status& status) {
  const std::lock_guard lock(mutex_);
  failure_.Update(status);
  changed_.notify_all();
}

void Confirmer::Attempt(const Task& task, absl::FunctionRef<void()> part) {
  try {
    part();
  } catch (const std::exception& error) {
    Fail(absl::InternalError(error.what()));
    Deliver(task, status());
    ranks_.Abort();
  }
}

void Confirmer::PrepareSlots() {
  copying_.Post([this] {
    Attempt({}, [this] {
      const absl::Status status =
          slots_.Prepare([this] { return preparing_stopped_.load(); });
      if (!absl::IsCancelled(status)) Fail(status);
    });
  });
}

void Confirmer::Post(Task task) {
  {
    const std::lock_guard lock(mutex_);
    ++rounds_left_;
    if (task.reading != nullptr) readings_.push_back(task.reading);
  }
  rounds_.Post([this, task = std::move(task)]() mutable {
    Attempt(task, [&] { Serve(task); });
    task = {};
    const std::lock_guard lock(mutex_);
    --rounds_left_;
    changed_.notify_all();
  });
}

absl::Status Confirmer::Submit(LiveCommit commit, bool first, bool guarded) {
  Task task = {Purpose::kCommit, std::move(commit)};
  {
    const std::lock_guard lock(mutex_);
    submitted_ = task.commit.cell->commit.id.sequence;
    if (first) next_copy_ = submitted_ + progress_.copy_every;
    if (options_.host_copies && submitted_ >= next_copy_) {
      task.purpose = Purpose::kCommitAndCopy;
      task.reading = std::make_shared<Reading>(Reading{.guarded = guarded});
    }
  }
  const std::shared_ptr<Reading> reading = task.reading;
  Post(std::move(task));
  if (reading != nullptr) AwaitUnguardedPart(*reading);
  // Here and not before the commit, so that a killed process's queue is likely
  // to end with one.
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return rounds_left_ < Journal::kDepth; });
  return failure_;
}

std::shared_future<Confirmer::Copied> Confirmer::Demand(LiveCommit commit,
                                                        bool guarded,
                                                        absl::Status readable) {
  const auto reading = std::make_shared<Reading>(Reading{.guarded = guarded});
  const auto result = std::make_shared<std::promise<Copied>>();
  std::shared_future<Copied> future = result->get_future();
  Post({Purpose::kDemand, std::move(commit), reading, result,
        std::move(readable)});
  AwaitUnguardedPart(*reading);
  return future;
}

absl::Status Confirmer::AwaitCommon(state::CommitId id) {
  Post({Purpose::kReport});
  RETURN_IF_ERROR(AwaitRounds());
  const std::lock_guard lock(mutex_);
  if (common_ == id) return absl::OkStatus();
  return absl::AbortedError("another rank could not copy it; see its log");
}

void Confirmer::AwaitUnguardedPart(Reading& reading) {
  if (!reading.guarded) return AwaitReads();
  if (!slots_.HasVolatile()) return;
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return reading.volatile_done; });
}

void Confirmer::AwaitReads(std::optional<Stream> training) {
  std::unique_lock lock(mutex_);
  for (const std::shared_ptr<Reading>& reading : std::exchange(readings_, {})) {
    const auto done = [&] { return reading->all_done; };
    while (training && !changed_.wait_for(lock, kStallPoll, done)) {
      lock.unlock();
      if (!probe_->IsBusy(*training)) training.reset();
      lock.lock();
    }
    reading->stalled_since = absl::Now();
    changed_.wait(lock, done);
  }
}

absl::Status Confirmer::AwaitRounds() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return rounds_left_ == 0; });
  return failure_;
}

absl::Status Confirmer::Stop() {
  preparing_stopped_ = true;
  AwaitRounds().IgnoreError();
  copying_.AwaitIdle();
  return status();
}

// Ends a task's copy, whether or not it was made.
void Confirmer::Deliver(const Task& task, Copied copied) {
  const std::lock_guard lock(mutex_);
  if (task.result != nullptr && copied.ok()) {
    const auto hold = std::make_shared<Copied>(copied);
    copied = std::shared_ptr<const checkpoint::Slot>(hold, (*hold)->get());
    holds_.push_back(*copied);
  }
  if (task.result != nullptr) task.result->set_value(std::move(copied));
  if (task.reading != nullptr) {
    task.reading->volatile_done = task.reading->all_done = true;
  }
  changed_.notify_all();
}

absl::Status Confirmer::AwaitDevice(checkpoint::Cell& cell) {
  // Polling needs no call to CUDA, so it can end while the GPU hangs.
  for (int polls = 1; !cell.blob.Holds(&Blob::Words::seal); ++polls) {
    if (stopping_) return absl::CancelledError("the run has ended");
    if (polls % 512 == 0) RETURN_IF_ERROR(probe_->Wait());
    absl::SleepFor(absl::Microseconds(polls < 4096 ? 100 : 1000));
  }
  cell.commit.sums.assign(cell.sums,
                          cell.sums + cell.commit.table->blocks().size());
  return absl::OkStatus();
}

// A copy that was asked for is not put off. One on the default schedule is.
void Confirmer::AwaitFreeSlot(const Task& task) {
  if (task.purpose == Purpose::kCommit ||
      (task.purpose == Purpose::kCommitAndCopy && options_.copy_every == 0)) {
    return;
  }
  copying_.AwaitIdle();
  const auto in_the_way = [&](const auto& hold) {
    const auto slot = hold.lock();
    return slot != nullptr && slot->commit.id != task.commit.cell->commit.id;
  };
  while (task.purpose == Purpose::kDemand && !stopping_) {
    if (const std::lock_guard lock(mutex_);
        std::ranges::none_of(holds_, in_the_way)) {
      return;
    }
    absl::SleepFor(absl::Milliseconds(1));
  }
}

Answer Confirmer::Prepare(const Task& task, bool diverged) {
  // Before the slots are listed, so that a copy which ends in between is seen.
  const bool busy = copying_.busy();
  Answer answer = {.purpose = static_cast<uint64_t>(task.purpose),
                   .aborted = std::atomic_ref(aborted_).load() != 0,
                   .diverged = diverged,
                   .busy = busy};
  if (task.commit.cell != nullptr) answer.id = task.commit.cell->commit.id;
  const auto slots = slots_.List();
  // Readers outside the job post the least sequence number that will do.
  const std::vector<uint64_t> requests = journal_.pool().PendingRequests();
  // A new slot could lie in memory that a successor would not find.
  const bool irreplaceable = IsAheadOfDaemon(journal_.pool());

  const std::lock_guard lock(mutex_);
  std::erase_if(holds_, [](const auto& hold) { return hold.expired(); });
  uint64_t older = 0;
  for (size_t i = 0; i < std::min(slots.size(), answer.slots.size()); ++i) {
    const state::CommitId id = slots[i]->commit.id;
    const auto by_writer = [&](const auto& hold) {
      return hold.lock() == slots[i];
    };
    const auto by_reader = [&](uint64_t least) {
      return older < least && least <= id.sequence && id <= common_;
    };
    answer.slots[i] = {id, irreplaceable ||
                               std::ranges::any_of(holds_, by_writer) ||
                               std::ranges::any_of(requests, by_reader)};
    older = id.sequence;
  }
  const absl::Duration gap = absl::Now() - planned_at_;
  const bool automatic = options_.copy_every == 0;
  // The steps may have become far longer since the interval was chosen.
  const bool overdue =
      automatic && gap > std::max(4 * planned_gap_, absl::Seconds(2));
  answer.wants_copy =
      !busy && (spoilt_ || overdue ||
                std::ranges::any_of(
                    requests, [&](uint64_t least) { return least > older; }));
  answer.interval = options_.copy_every;
  if (automatic && task.purpose == Purpose::kCommitAndCopy) {
    std::optional<int> cores;
    if (options_.device.is_host()) cores = snapshot::MaxThreads();
    const auto steps =
        static_cast<int64_t>(answer.id.sequence - planned_sequence_);
    answer.interval = IntervalFor(cost_, gap / steps, cores);
  }
  return answer;
}

absl::StatusOr<Verdict> Confirmer::HoldRound(const Answer& own) {
  if (!IsEnabled(Check::kConfirmation)) {
    Answer trusting = own;
    trusting.aborted = false;
    return Combine({&trusting, 1});
  }
  const absl::StatusOr<std::vector<Answer>> all = ranks_.Gather(own);
  if (!all.ok()) {
    return Unconfirmed("one has died or left (" + MessageOf(all.status()) +
                       ")");
  }
  const Verdict verdict = Combine(*all);
  if (verdict.confirmed()) return verdict;
  return Unconfirmed(verdict.aborted_rank
                         ? absl::StrCat("a collective was aborted on rank ",
                                        *verdict.aborted_rank)
                         : "they make different calls");
}

void Confirmer::Judge(const Task& task, const Verdict& verdict,
                      const std::string& own) {
  const state::Commit& commit = task.commit.cell->commit;
  checkpoint::Header& header = *journal_.header();
  const std::lock_guard lock(mutex_);
  if (verdict.usable()) {
    task.commit.cell->blob.Set(&Blob::Words::usable);
    last_usable_ = task.commit.cell;
    progress_.usable_step = commit.step;
    if (commit.step >= header.diverged_at) {
      checkpoint::Store(header.diverged_at, 0);
    }
    progress_.diverged_at = options_.diverged_at;
    progress_.divergence.clear();
    return;
  }
  if (progress_.divergence.empty()) {
    progress_.diverged_at = std::max<uint64_t>(commit.step, 1) - 1;
    checkpoint::Store(header.diverged_at, *progress_.diverged_at + 1);
  }
  const uint64_t safe = progress_.copied_step.value_or(0);
  progress_.divergence = absl::StrCat(
      "the state diverged at step ", *progress_.diverged_at, ": ",
      own.empty() ? absl::StrCat("rank ", *verdict.diverged_rank,
                                 " has values that are not finite")
                  : own,
      ". No commit counts while that is so, and a successor would go back to ",
      progress_.copied_step
          ? absl::StrCat("step ", safe, ", losing ", commit.step - safe,
                         commit.step - safe == 1 ? " step" : " steps")
          : "the job's snapshot");
}

void Confirmer::Schedule(const Task& task, const Verdict& verdict) {
  const uint64_t sequence = task.commit.cell->commit.id.sequence;
  const absl::Time now = absl::Now();
  const std::lock_guard lock(mutex_);
  if (task.purpose == Purpose::kCommitAndCopy) {
    const uint64_t interval = progress_.copy_every = verdict.interval;
    next_copy_ =
        sequence +
        (verdict.may_copy ? interval : std::min(interval, kPostponement));
    planned_gap_ = (now - planned_at_) * static_cast<int64_t>(interval) /
                   static_cast<int64_t>(sequence - planned_sequence_);
    planned_at_ = now;
    planned_sequence_ = sequence;
  } else if (task.purpose == Purpose::kDemand) {
    // Its time is not that of a step.
    if (sequence <= planned_sequence_ + 1) {
      planned_at_ = now;
      planned_sequence_ = sequence;
    }
  } else if (verdict.wants_copy && verdict.usable()) {
    next_copy_ =
        std::min(next_copy_, ranks_.size() == 1 ? submitted_ + 1
                                                : sequence + Journal::kDepth);
  }
}

void Confirmer::NoteCommon(state::CommitId common) {
  const auto slots = slots_.List();
  const std::lock_guard lock(mutex_);
  if (std::exchange(common_, common) == common) return;
  progress_.copied_step.reset();
  for (const auto& slot : slots) {
    if (slot->commit.id != common) continue;
    progress_.copied_step = slot->commit.step;
    journal_.SetStatus(slot->commit.step, slot->commit.time);
    journal_.SetHasHostCopy(options_.host_copies);
  }
}

void Confirmer::Serve(const Task& task) {
  const bool is_commit = task.purpose <= Purpose::kCommitAndCopy;
  absl::Status ready = status();
  if (ready.ok() && is_commit) ready = AwaitDevice(*task.commit.cell);
  std::string divergence;
  bool diverged =
      task.purpose == Purpose::kDemand && task.commit.cell != last_usable_;
  if (ready.ok() && is_commit && last_usable_ != nullptr) {
    divergence =
        state::FindDivergence(task.commit.cell->commit, last_usable_->commit);
    diverged = !divergence.empty();
  }
  if (ready.ok()) AwaitFreeSlot(task);
  const absl::StatusOr<Verdict> verdict =
      ready.ok() ? HoldRound(Prepare(task, diverged)) : ready;
  if (!verdict.ok()) {
    Fail(verdict.status());
    if (!ready.ok()) ranks_.Abort();  // Or the others would wait for this one.
    return Deliver(task, verdict.status());
  }
  NoteCommon(verdict->common);
  if (task.purpose == Purpose::kReport) return;
  if (is_commit) Judge(task, *verdict, divergence);
  Schedule(task, *verdict);
  if (task.purpose == Purpose::kCommit) return;
  // A demand has waited for the file writers, and overrides the readers.
  if (!verdict->usable() || (is_commit && !verdict->may_copy)) {
    return Deliver(task, absl::FailedPreconditionError(progress().divergence));
  }
  copying_.Post([this, task, keep = verdict->common] {
    Attempt(task, [&] { Copy(task, keep); });
  });
}

void Confirmer::Copy(const Task& task, state::CommitId keep) {
  const checkpoint::Cell& cell = *task.commit.cell;
  // The new slot may share a replica with an inherited one, or be one.
  if (const absl::Status checked = slots_.CheckInherited(nullptr);
      !checked.ok()) {
    return Deliver(task, checked);
  }
  for (const auto& slot : slots_.List()) {
    if (slot->commit.id == cell.commit.id) return Deliver(task, slot);
  }
  if (!task.readable.ok()) return Deliver(task, task.readable);
  Reading& reading = *task.reading;
  checkpoint::TransferCost cost;
  absl::Duration stalled;
  const auto finish = [&](bool Reading::* part) {
    const std::lock_guard lock(mutex_);
    reading.*part = true;
    stalled = absl::Now() - std::max(cost.start, reading.stalled_since);
    changed_.notify_all();
  };
  Copied copied = slots_.Fill({&cell, task.commit.placement->data, keep,
                               [&] { finish(&Reading::volatile_done); },
                               [&] { finish(&Reading::all_done); }},
                              cost);
  const bool spoilt = absl::IsAborted(copied.status());
  if (!copied.ok() && !spoilt && task.result == nullptr) {
    Fail(WithContext(copied.status(), "cannot make a host copy"));
  }
  if (copied.ok() && ranks_.size() == 1 && options_.host_copies) {
    NoteCommon(cell.commit.id);
  }
  {
    const std::lock_guard lock(mutex_);
    spoilt_ = spoilt;
    if (task.result == nullptr) {
      cost_ = {cost.all, reading.guarded ? cost.urgent : cost.all,
               std::max(stalled, absl::ZeroDuration()), cost.cpu};
    }
  }
  Deliver(task, std::move(copied));
}

}  // namespace gpumemd::resume
