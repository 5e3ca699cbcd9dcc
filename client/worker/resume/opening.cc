#include "client/worker/resume/opening.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/worker/resume/checks.h"
#include "client/worker/resume/format1.h"
#include "client/worker/resume/orphans.h"
#include "client/worker/resume/shared_base.h"
#include "platform/errors.h"
#include "platform/status_macros.h"
#include "platform/text.h"
#include "proto/job_status.h"

namespace gpumemd::resume {
namespace {

using checkpoint::Header;
using checkpoint::Store;

// Far more steps than any job has, and few enough that no sum of them wraps.
constexpr uint64_t kMaxCopyEvery = uint64_t{1} << 32;

// The first of the job's own blocks whose digest is not the commit's, if there
// is one.
const state::Block* FirstDifference(const state::Commit& commit,
                                    std::span<const kernels::Sums> sums,
                                    bool all_blocks) {
  const std::span blocks = commit.table->blocks();
  for (size_t i = 0; i < blocks.size() && IsEnabled(Check::kDigests); ++i) {
    if (!blocks[i].shared && sums[i].digest != commit.sums[i].digest &&
        (all_blocks || !checkpoint::IsInCell(blocks[i]))) {
      return &blocks[i];
    }
  }
  return nullptr;
}

absl::Status AfterLoss(const std::string& lost, const absl::Status& status) {
  return lost.empty()
             ? status
             : WithContext(status, lost + ", and its fallback fails too");
}

}  // namespace

absl::Status Job::Condemn() {
  // This waits for all, so none gives the job up while another may still save.
  ASSIGN_OR_RETURN(Orphans orphans, Orphans::Find(client, name, ranks));
  const absl::Status made = journal->Create();
  if (made.ok()) Store(journal->header()->discarding, 1);
  RETURN_IF_ERROR(ranks.Agree(made));
  return orphans.Delete();
}

absl::Status Opening::OpenJournal() {
  ASSIGN_OR_RETURN(job_.journal,
                   checkpoint::Journal::Open(job_.pools->copies()));
  return absl::OkStatus();
}

absl::Status Opening::Lease(const Ranks& group) {
  const RunOptions& options = job_.options;
  if (options.group != nullptr && options.group->device() != job_.device) {
    return absl::InvalidArgumentError(
        "its group is on another device; use one device for both");
  }
  if (std::ranges::count(std::array{options.fresh, options.standby,
                                    options.go_back.has_value()},
                         true) > 1) {
    return absl::InvalidArgumentError(
        "each of `fresh`, `standby` and `go_back` asks for another state; pass "
        "only one of them");
  }
  if (!options.host_copies && options.fallbacks.empty()) {
    return absl::InvalidArgumentError(
        "without host copies, a death inside an update needs a snapshot; give "
        "the job one");
  }
  if (options.copy_every > kMaxCopyEvery) {
    return absl::InvalidArgumentError(
        absl::StrCat("`copy_every` is ", options.copy_every,
                     "; give a number up to ", kMaxCopyEvery));
  }
  // What needs no lease comes first, so that a standby has it ready.
  ASSIGN_OR_RETURN(job_.digester, state::Digester::Create(job_.device));
  if (options.standby) {
    view_.emplace(job_.client, PoolName(job_.name, group.rank(), kCopiesPart),
                  job_.device);
  }
  ASSIGN_OR_RETURN(job_.pools,
                   JobPools::Open(job_.client, job_.name, group.rank(),
                                  group.size(), job_.device, options));
  if (view_) view_->Stop();
  absl::Status opened = OpenJournal();
  if (!opened.ok() && options.fresh) {
    RETURN_IF_ERROR(job_.pools->ResetCopies());
    opened = OpenJournal();
  }
  RETURN_IF_ERROR(opened);
  job_.live = std::make_unique<LiveCopy>(*job_.pools, job_.before_unmap);
  fallback_.emplace(job_.client, job_.name, options, job_.ranks);
  return absl::OkStatus();
}

absl::Status Opening::RequireSameOptions() {
  const RunOptions& options = job_.options;
  ASSIGN_OR_RETURN(
      const auto all,
      job_.ranks.Gather(std::array<uint64_t, 5>{
          options.fresh, options.go_back.has_value(), options.first_step,
          options.copy_every, options.host_copies}));
  constexpr const char* kNames[] = {"fresh", "go_back", "first_step",
                                    "copy_every", "host_copies"};
  for (const auto& other : all) {
    const auto differing = std::ranges::mismatch(other, all[0]).in1;
    if (differing == other.end()) continue;
    return absl::InvalidArgumentError(absl::StrCat(
        "only some ranks pass `", kNames[differing - other.begin()],
        "`, or they differ in it; pass the same on all"));
  }
  return absl::OkStatus();
}

absl::Status Opening::Open(const Ranks& group) {
  RETURN_IF_ERROR(group.Agree(Lease(group)));
  ASSIGN_OR_RETURN(job_.ranks, group.SideChannel());
  RETURN_IF_ERROR(RequireSameOptions());
  RETURN_IF_ERROR(Inspect());
  sources_.emplace(job_.client, job_.name, job_.device, job_.ranks);
  RETURN_IF_ERROR(sources_->Begin(job_.options, *fallback_));
  if (sources_->HasRequest() && !WasDiscarded(all_)) {
    RETURN_IF_ERROR(sources_->AddAllPools(*survey_, job_.pools->live(),
                                          /*trust_live=*/true));
  }
  absl::Status loss;
  if (!sources_->RequestApplies()) {
    sources_->DropPools();
    loss = TakeFromPools();
    if (!loss.ok() && !absl::IsDataLoss(loss)) return loss;
  }
  if (chosen_.cell == nullptr) RETURN_IF_ERROR(StartElsewhere(loss));
  return Describe();
}

// Changes nothing.
absl::Status Opening::Inspect() {
  survey_.emplace(*job_.journal);
  Pool& live = job_.pools->live();
  survey_->holdings().begun |=
      live.FindTensor(kBegunTensor).ok() ||
      (v1_job::IsFormat1(live) && !live.suspect().empty());
  ASSIGN_OR_RETURN(all_, job_.ranks.Gather(survey_->holdings()));
  return absl::OkStatus();
}

absl::Status Opening::WriteMigrated(uint64_t sequence) {
  Pool& live = job_.pools->live();
  ASSIGN_OR_RETURN(const v1_job::Control control, v1_job::ReadControl(live));
  ASSIGN_OR_RETURN(const v1_job::Job old,
                   v1_job::ReadJob(live, control, sequence));
  recovery_.repaired = old.repaired;
  // An earlier attempt may have left a part.
  view_.reset();
  survey_.reset();
  job_.journal.reset();
  RETURN_IF_ERROR(job_.pools->ResetCopies());
  RETURN_IF_ERROR(OpenJournal());
  // The old pool is deleted before the new one is filled, so a slot or a file
  // must have the step meanwhile.
  const bool in_file =
      std::ranges::any_of(fallback_->Sources(), [&](const Source& file) {
        return file.lineage.name == job_.name && file.lineage.step == old.step;
      });
  auto temporary =
      WriteFormat1(old, *job_.journal, job_.options.host_copies || !in_file);
  if (absl::IsResourceExhausted(temporary.status())) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "it has format 1, and there is no room for the host copy that converts "
        "it: ",
        temporary.status().message(),
        ". Make room, or write its snapshot with `gpumemctl snapshot` and turn "
        "`host_copies` off"));
  }
  RETURN_IF_ERROR(temporary.status());
  Store(job_.journal->header()->branch,
        LineageOfFormat1(job_.name, control).branch);
  survey_.emplace(*job_.journal);
  if (*temporary != nullptr) survey_->AddSlot(*std::move(temporary));
  return absl::OkStatus();
}

// The old pools stay until Restore, which all ranks reach only with their
// slots.
absl::Status Opening::Migrate() {
  Pool& live = job_.pools->live();
  const absl::StatusOr<v1_job::Control> own =
      live.suspect().empty() ? v1_job::ReadControl(live) : v1_job::Control{};
  RETURN_IF_ERROR(job_.ranks.Agree(own.status()));
  ASSIGN_OR_RETURN(const auto controls, job_.ranks.Gather(*own));
  const absl::StatusOr<uint64_t> sequence = v1_job::CommitToRecover(controls);
  if (!sequence.ok()) {
    // Some ranks may have got as far as deleting theirs.
    return std::ranges::any_of(all_, &Holdings::begun) ? absl::OkStatus()
                                                       : sequence.status();
  }
  if (*sequence == 0) return absl::OkStatus();
  RETURN_IF_ERROR(job_.ranks.Agree(WriteMigrated(*sequence)));
  Store(job_.journal->header()->begun, 1);
  survey_->holdings().begun = true;
  return absl::OkStatus();
}

absl::Status Opening::CheckLive() {
  Pool& pool = job_.pools->live();
  if (!pool.suspect().empty()) {
    why_not_live_ = "its live pool is suspect: " + pool.suspect();
    return absl::OkStatus();
  }
  if (v1_job::IsFormat1(pool)) {
    why_not_live_ = "its pool had format 1";
    return absl::OkStatus();
  }
  const checkpoint::StoredTable* digested = nullptr;
  std::shared_ptr<const Placement> placement;
  std::vector<kernels::Sums> sums;
  for (const std::shared_ptr<checkpoint::Cell>& cell : survey_->sealed()) {
    if (std::exchange(digested, cell->stored.get()) != cell->stored.get()) {
      ASSIGN_OR_RETURN(placement, job_.live->Find(*cell->stored));
      if (placement != nullptr) {
        RETURN_IF_ERROR(job_.digester->Plan(*placement->table, placement->data,
                                            job_.options.stream));
        ASSIGN_OR_RETURN(sums, job_.digester->Take(job_.options.stream));
      }
    }
    const state::Block* differing =
        placement ? FirstDifference(cell->commit, sums, false) : nullptr;
    Candidate* candidate = survey_->Find(cell->commit.id);
    if (placement != nullptr && differing == nullptr && candidate != nullptr) {
      candidate->live = true;
      matching_.push_back({cell, placement});
      if (candidate->usable) break;
    } else if (why_not_live_.empty() && matching_.empty()) {
      why_not_live_ =
          differing == nullptr
              ? "its live pool is gone"
              : absl::StrCat(Quote(differing->name),
                             " had changed since the commit of step ",
                             cell->commit.step);
    }
  }
  return absl::OkStatus();
}

void Opening::TakeLive(state::CommitId id) {
  chosen_ = *std::ranges::find(matching_, id, [](const LiveCommit& each) {
    return each.cell->commit.id;
  });
  const std::span blocks = chosen_.placement->table->blocks();
  const std::string_view bytes = chosen_.cell->cpu_bytes;
  uint64_t at = 0;
  for (size_t i = 0; i < blocks.size(); ++i) {
    if (!checkpoint::IsInCell(blocks[i])) continue;
    at += bytes.copy(chosen_.placement->data[i], blocks[i].bytes, at);
  }
  chosen_.cell->blob.Set(&checkpoint::Blob::Words::usable);
  recovery_.source = RunSource::kLive;
}

absl::StatusOr<bool> Opening::CheckCopy(const Candidate& candidate) {
  if (survey_->Find(candidate.id)->live || !IsEnabled(Check::kDigests))
    return true;
  const auto slot = survey_->SlotOf(candidate.id);
  in_view_ = view_ ? view_->Find(*slot) : std::nullopt;
  if (in_view_ && matching_.empty()) {
    // The live copy holds no commit that could be lost, and the device takes
    // the digests far sooner than the CPU.
    absl::StatusOr<std::shared_ptr<const Placement>> uploaded = Upload(*slot);
    if (uploaded.ok()) {
      uploaded_ = *std::move(uploaded);
      return true;
    }
    if (!absl::IsAborted(uploaded.status())) return uploaded.status();
  } else if (in_view_ && checkpoint::MatchesDigests(slot->commit, *in_view_)
                             .value_or(false)) {
    return true;
  }
  in_view_.reset();
  ASSIGN_OR_RETURN(const bool whole,
                   checkpoint::MatchesDigests(slot->commit, slot->data));
  if (whole) return true;
  survey_->DropSlot(candidate.id);
  absl::StrAppend(&why_not_live_, why_not_live_.empty() ? "" : ", and ",
                  "the host copy of step ", candidate.step, " is damaged");
  return false;
}

absl::StatusOr<std::shared_ptr<const Placement>> Opening::Upload(
    const checkpoint::Slot& slot) {
  matching_.clear();
  JobPools& pools = *job_.pools;
  if (!pools.live().suspect().empty() || v1_job::IsFormat1(pools.live())) {
    job_.live.reset();
    RETURN_IF_ERROR(pools.ResetLive());
    job_.live = std::make_unique<LiveCopy>(pools, job_.before_unmap);
  }
  Stream stream = job_.options.stream;
  Backend& backend = job_.digester->backend();
  RETURN_IF_ERROR(pools.MarkFormat(backend, stream));
  RETURN_IF_ERROR(pools.MarkBegun());
  const state::Commit& commit = slot.commit;
  ASSIGN_OR_RETURN(auto placement, job_.live->Place(commit.table, nullptr, {},
                                                    backend, stream));
  const std::vector<char*>& data = in_view_ ? *in_view_ : slot.data;
  std::vector<checkpoint::Move> moves;
  for (const state::Block& block : commit.table->blocks()) {
    const size_t i = moves.size();
    moves.push_back({placement->data[i], data[i],
                     block.shared ? 0 : block.bytes, block.on_host});
  }
  RETURN_IF_ERROR(
      in_view_ ? checkpoint::UploadPinned(moves, job_.device, view_->pinner())
               : checkpoint::Upload(moves, job_.device));
  RETURN_IF_ERROR(job_.digester->Plan(*commit.table, placement->data, stream));
  ASSIGN_OR_RETURN(const auto sums, job_.digester->Take(stream));
  if (const state::Block* block = FirstDifference(commit, sums, true)) {
    return absl::AbortedError(
        Quote(block->name) +
        " changed on its way from the host copy, which is "
        "whole; check the GPU with `gpumemctl doctor`, and start again");
  }
  return placement;
}

absl::Status Opening::Restore(const checkpoint::Slot& slot) {
  std::shared_ptr<const Placement> placement = std::move(uploaded_);
  if (placement == nullptr) {
    ASSIGN_OR_RETURN(placement, Upload(slot));
  }
  // The commit is recorded again, as one of the live copy in its new homes.
  const state::Commit& commit = slot.commit;
  auto cell = std::make_shared<checkpoint::Cell>(checkpoint::Cell{commit});
  ASSIGN_OR_RETURN(cell->stored, job_.journal->WriteTable(
                                     commit.table, placement->HomeNames()));
  RETURN_IF_ERROR(job_.journal->WriteCell(*cell, placement->data));
  std::ranges::copy(commit.sums, cell->sums);
  cell->blob.Set(&checkpoint::Blob::Words::usable);
  cell->blob.Set(&checkpoint::Blob::Words::seal);
  chosen_ = {std::move(cell), std::move(placement)};
  recovery_.source = RunSource::kHostCopy;
  return absl::OkStatus();
}

absl::Status Opening::TakeFromPools() {
  const Ranks& ranks = job_.ranks;
  if (WasDiscarded(all_)) return absl::OkStatus();
  RETURN_IF_ERROR(Migrate());
  RETURN_IF_ERROR(ranks.Agree(CheckLive()));
  while (true) {
    ASSIGN_OR_RETURN(all_, ranks.Gather(survey_->holdings()));
    ASSIGN_OR_RETURN(const std::optional<Candidate> best, ChooseCommit(all_));
    if (!best) return absl::OkStatus();
    RETURN_IF_ERROR(sources_->AddUsablePools(*survey_, *best));
    ASSIGN_OR_RETURN(start_, sources_->Choose());
    if (!start_.TakesPools()) return absl::OkStatus();
    // No commit in a live copy is overwritten until every rank has found its
    // copy whole.
    const absl::StatusOr<bool> whole = CheckCopy(*best);
    RETURN_IF_ERROR(ranks.Agree(whole.status()));
    ASSIGN_OR_RETURN(const auto all, ranks.Gather<int>(*whole ? 1 : 0));
    if (std::ranges::count(all, 0) != 0) {
      sources_->DropPools();
      uploaded_.reset();
      continue;
    }
    if (!survey_->Find(best->id)->live) {
      return ranks.Agree(Restore(*survey_->SlotOf(best->id)));
    }
    TakeLive(best->id);
    return ranks.Agree(absl::OkStatus());
  }
}

absl::Status Opening::StartElsewhere(const absl::Status& loss) {
  const Ranks& ranks = job_.ranks;
  const bool asked = sources_->RequestApplies();
  if (!asked && !WasDiscarded(all_)) {
    RETURN_IF_ERROR(sources_->AddAllPools(*survey_, job_.pools->live(),
                                          /*trust_live=*/false));
  }
  const std::optional<Source> pools = sources_->PoolsWithSteps();
  RETURN_IF_ERROR(ranks.Agree(
      !pools && job_.pools->stood_by()
          ? absl::AlreadyExistsError(
                "its writer finished it, or failed before its first "
                "step, so there is nothing for this standby to take over")
          : absl::OkStatus()));
  std::string& lost = recovery_.lost;
  const absl::Status why =
      ranks.Agree(why_not_live_.empty() ? absl::OkStatus()
                                        : absl::DataLossError(why_not_live_));
  if (pools && !loss.ok()) {
    lost = MessageOf(loss);
    if (!why.ok()) absl::StrAppend(&lost, " (", why.message(), ")");
  }
  RETURN_IF_ERROR(AfterLoss(lost, fallback_->RequireReadable(asked)));
  absl::StatusOr<Start> start = sources_->Choose();
  if (!start.ok()) {
    if (lost.empty()) return start.status();
    const auto& paths = job_.options.fallbacks;
    if (!paths.empty() && !sources_->HasFiles()) {
      lost += ", and there is no snapshot at " + Quote(paths[0]);
    }
    return WithContext(start.status(), lost);
  }
  start_ = *std::move(start);
  if (pools && !asked && lost.empty()) {
    if (pools->facts.state != Source::State::kUsable) {
      lost = "its ranks no longer have their pools";
    } else if (!why.ok()) {
      lost = MessageOf(why);
    } else {
      lost = absl::StrCat("its pools are of step ", pools->lineage.step,
                          ", and it has since reached step ", start_.step);
    }
  }
  if (!start_.source || start_.source->file_id.empty()) return absl::OkStatus();
  return AfterLoss(lost, fallback_->Take(*start_.source));
}

absl::Status Opening::Describe() {
  step_ = start_.step;
  recovery_.request = start_.request;
  recovery_.request_note = start_.request_note;
  if (chosen_.cell != nullptr) {
    const state::Commit& commit = chosen_.cell->commit;
    format1_ = commit.id.branch == state::kFormat1Branch;
    recovery_.resumed = true;
    recovery_.age = absl::Now() - commit.time;
    recovery_.state = commit.state;
    const Header& header = *job_.journal->header();
    if (header.attached_at != 0) {
      recovery_.deaths =
          1 + (header.attached_at == step_ + 1 ? header.deaths : 0);
    }
  } else if (fallback_->found()) {
    const state::Lineage& origin = fallback_->origin();
    format1_ = origin.format1;
    recovery_.source = RunSource::kSnapshot;
    recovery_.age = absl::Now() - origin.time;
    recovery_.state = fallback_->state();
    recovery_.snapshot = fallback_->source();
    recovery_.snapshot_ranks = origin.ranks;
  }
  if (recovery_.source == RunSource::kNone || WasDiscarded(all_) ||
      start_.request == RunRequest::kApplied) {
    return absl::OkStatus();
  }
  for (const Holdings& rank : all_) {
    recovery_.steps_lost = std::max(recovery_.steps_lost,
                                    std::max(rank.newest_step, step_) - step_);
  }
  ASSIGN_OR_RETURN(
      const auto diverged,
      job_.ranks.Gather(survey_ ? survey_->diverged_at().value_or(UINT64_MAX)
                                : UINT64_MAX));
  if (const uint64_t first = std::ranges::min(diverged); first != UINT64_MAX) {
    diverged_at_ = first;
  }
  if (!recovery_.resumed) return absl::OkStatus();

  const absl::Status why = job_.ranks.Agree(
      why_not_live_.empty() || (recovery_.source == RunSource::kLive &&
                                recovery_.steps_lost == 0)
          ? absl::OkStatus()
          : absl::DataLossError(why_not_live_));
  if (diverged_at_ && recovery_.steps_lost != 0) {
    recovery_.lost = absl::StrCat("its state diverged at step ", *diverged_at_);
  } else if (!why.ok()) {
    recovery_.lost = MessageOf(why);
  } else if (recovery_.steps_lost != 0) {
    recovery_.lost = job_.ranks.size() > 1
                         ? "not all ranks had confirmed a later commit"
                         : "its device had not reached a later commit";
  }
  return absl::OkStatus();
}

std::shared_ptr<const state::Table> Opening::table() const {
  if (chosen_.cell != nullptr) return chosen_.cell->commit.table;
  return fallback_->found() ? fallback_->table() : nullptr;
}

std::optional<state::Lineage> Opening::OwnFile() const {
  const state::Lineage now =
      job_.journal->header()->LineageAt(job_.name, step_);
  for (const Source& file : fallback_->Sources()) {
    if (file.facts.kind == Source::Kind::kOwnFile &&
        file.lineage.job == now.job && now.DescendsFrom(file.lineage)) {
      return file.lineage;
    }
  }
  return std::nullopt;
}

absl::Status Opening::ResetPools() {
  view_.reset();
  matching_.clear();
  survey_.reset();
  job_.live.reset();
  job_.journal.reset();
  JobPools& pools = *job_.pools;
  RETURN_IF_ERROR(pools.ResetLive());
  RETURN_IF_ERROR(pools.ResetCopies());
  RETURN_IF_ERROR(OpenJournal());
  job_.live = std::make_unique<LiveCopy>(pools, job_.before_unmap);
  RETURN_IF_ERROR(job_.journal->Create());
  return pools.MarkFormat(job_.digester->backend(), job_.options.stream);
}

absl::Status Opening::MakeWay(const state::Table& table,
                              const SharedHomes& shared) {
  if (fallback_->found()) {
    RETURN_IF_ERROR(AfterLoss(recovery_.lost,
                              fallback_->Check(table, sources_->HasPools())));
    RETURN_IF_ERROR(
        AfterLoss(recovery_.lost, fallback_->CheckShared(table, shared)));
  }
  RETURN_IF_ERROR(job_.Condemn());
  return job_.ranks.Agree(ResetPools());
}

absl::Status Opening::TakeShared(const state::Table& table,
                                 const SharedHomes& shared) {
  ASSIGN_OR_RETURN(
      chosen_.placement,
      JoinShared(chosen_, table, shared, *job_.digester, job_.options.stream));
  return absl::OkStatus();
}

absl::StatusOr<Opening::Found> Opening::Settle() {
  ASSIGN_OR_RETURN(const uint64_t branch, job_.ranks.Draw());
  Header& header = *job_.journal->header();
  Found found = {std::exchange(chosen_, {}), {}, diverged_at_};
  if (found.commit.cell != nullptr) {
    // A kill may have come between two ranks' marks.
    Store(header.begun, 1);
    survey_->VoidAfter(found.commit.cell->commit.id);
    found.slots = survey_->slots();
    std::erase_if(found.slots, [](const auto& slot) { return !slot->stored; });
  } else {
    Store(header.job, start_.job != 0 ? start_.job : branch);
    Store(header.ranks, job_.ranks.size());
  }
  matching_.clear();
  survey_.reset();
  header.SetHistory(start_.history);
  NoteStarted(job_.name);
  Store(header.host_copies, job_.options.host_copies ? 1 : 0);
  if (!job_.options.host_copies) job_.journal->SetHasHostCopy(false);
  Store(header.branch, branch);
  Store(header.diverged_at, diverged_at_ ? *diverged_at_ + 1 : 0);
  Store(header.deaths, recovery_.deaths);
  Store(header.attached_at, step_ + 1);
  return found;
}

}  // namespace gpumemd::resume
