#include "client/worker/resume/job_reader.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/worker/checkpoint/parallel.h"
#include "client/worker/checkpoint/transfer.h"
#include "client/worker/resume/format1.h"
#include "client/worker/resume/job_pools.h"
#include "client/worker/resume/shared_base.h"
#include "platform/errors.h"
#include "platform/status_macros.h"
#include "platform/text.h"
#include "proto/job_status.h"

namespace gpumemd::resume {
namespace {

// The longest that a job keeps a slot for a reader.
constexpr absl::Duration kHold = absl::Seconds(30);
// A job that has made no commit for this long is dead, idle or slow, and its
// live copy stays as it is for a while.
constexpr absl::Duration kQuiet = absl::Milliseconds(500);

absl::Status NoStepYet(const std::string& name) {
  return absl::FailedPreconditionError(
      "pool " + Quote(name) +
      " holds no step of a job; wait until the job has started");
}

absl::Status Overwritten() {
  return absl::AbortedError("its tensors changed while they were being read");
}

std::vector<bool> WantedBlocks(const state::Table& table,
                               const JobReader::Request& request) {
  std::vector<bool> wanted(table.blocks().size());
  for (size_t i = 0; i < table.tensors().size(); ++i) {
    if (!request.wanted || request.wanted(table.tensors()[i])) {
      wanted[table.block_of(i)] = true;
    }
  }
  return wanted;
}

}  // namespace

absl::Status JobCopy::CheckUnchanged() const {
  return std::ranges::all_of(ranks, &checkpoint::Slot::Unchanged)
             ? absl::OkStatus()
             : Overwritten();
}

absl::StatusOr<Pool> JobReader::OpenPart(int rank, std::string_view part) {
  absl::StatusOr<Pool> pool =
      OpenToRead(client_, PoolName(name_, rank, part), options_.owner);
  if (rank == 0 || !absl::IsNotFound(pool.status())) return pool;
  return absl::NotFoundError(absl::StrCat(
      "rank ", rank,
      " has no pool on this node; a job that spans nodes must write its own "
      "snapshots, with run.snapshot or a period"));
}

absl::StatusOr<std::optional<JobReader>> JobReader::Open(
    Client client, std::string_view name, snapshot::ReadOptions options) {
  JobReader reader(std::move(client), name, std::move(options));
  absl::StatusOr<Pool> first = reader.OpenPart(0, kCopiesPart);
  const bool has_copies = first.ok() && first->labels().contains(kPartLabel);
  if (has_copies) {
    if (first->labels().at(kRankLabel) != "0") {
      return absl::FailedPreconditionError("pool " + Quote(name) + " is rank " +
                                           first->labels().at(kRankLabel) +
                                           " of a job; give the job's name");
    }
    ASSIGN_OR_RETURN(const auto journal, checkpoint::Journal::Open(*first));
    const checkpoint::Header* header = journal->header();
    if (header != nullptr && header->begun != 0 && header->discarding == 0) {
      for (int rank = 0; std::cmp_less(rank, header->ranks); ++rank) {
        ASSIGN_OR_RETURN(Pool pool, reader.OpenPart(rank, kCopiesPart));
        reader.copies_.push_back(std::move(pool));
      }
      return reader;
    }
  }
  ASSIGN_OR_RETURN(Pool live, reader.OpenPart(0, ""));
  if (v1_job::IsFormat1(live)) return reader;
  if (has_copies || live.FindTensor(kControlTensor).ok()) {
    return NoStepYet(reader.name_);
  }
  return std::nullopt;
}

absl::StatusOr<JobCopy> JobReader::ReadFormat1() {
  std::vector<Pool> pools;
  std::vector<v1_job::Control> controls;
  do {
    const int rank = static_cast<int>(pools.size());
    ASSIGN_OR_RETURN(const Pool found, OpenPart(rank, ""));
    // Its commits have no digests, so nothing may write it meanwhile.
    absl::StatusOr<Pool> pool = client_.OpenPool(found.name(), found.device(),
                                                 {.owner = options_.owner});
    RETURN_IF_ERROR(WithContext(
        pool.status(), "it has format 1, and can be read only while stopped"));
    ASSIGN_OR_RETURN(controls.emplace_back(), v1_job::ReadControl(*pool));
    pools.push_back(*std::move(pool));
  } while (pools.size() < controls[0].ranks);
  ASSIGN_OR_RETURN(const uint64_t sequence, v1_job::CommitToRecover(controls));
  if (sequence == 0) return NoStepYet(name_);
  JobCopy copy;
  for (size_t i = 0; i < pools.size(); ++i) {
    ASSIGN_OR_RETURN(const v1_job::Job job,
                     v1_job::ReadJob(pools[i], controls[i], sequence));
    ASSIGN_OR_RETURN(const auto slot, SlotOfFormat1(job, job.owned));
    copy.origin = LineageOfFormat1(name_, controls[0]);
    copy.origin.step = job.step;
    copy.repaired |= job.repaired;
    copy.ranks.push_back(*slot);
  }
  return copy;
}

absl::Status JobReader::Refresh() {
  ranks_.clear();
  ranks_.resize(copies_.size());
  for (size_t i = 0; i < copies_.size(); ++i) {
    ASSIGN_OR_RETURN(ranks_[i].journal, checkpoint::Journal::Open(copies_[i]));
    ranks_[i].survey.emplace(*ranks_[i].journal);
  }
  for (const auto& [rank, id] : damaged_) ranks_[rank].survey->DropSlot(id);
  return absl::OkStatus();
}

absl::StatusOr<Candidate> JobReader::Choose(bool with_live) {
  std::vector<Holdings> all;
  for (Rank& rank : ranks_) {
    for (const auto& cell : rank.survey->sealed()) {
      Candidate* candidate = rank.survey->Find(cell->commit.id);
      if (candidate != nullptr) candidate->live = with_live;
    }
    all.push_back(rank.survey->holdings());
  }
  ASSIGN_OR_RETURN(const std::optional<Candidate> best, ChooseCommit(all));
  if (!best) return absl::NotFoundError("the job has been deleted");
  return *best;
}

std::optional<state::CommitId> JobReader::FindSlot(uint64_t least) {
  for (const auto& slot : ranks_[0].survey->slots()) {
    const state::CommitId id = slot->commit.id;
    const auto has = [&](Rank& rank) {
      return rank.survey->SlotOf(id) != nullptr;
    };
    if (id.sequence >= least && std::ranges::all_of(ranks_, has)) return id;
  }
  return std::nullopt;
}

absl::Status JobReader::FetchLive(int rank, const checkpoint::Cell& cell,
                                  std::span<char* const> into) {
  std::array<absl::StatusOr<Pool>, 2> pools;
  pools[0] = OpenPart(rank, "");
  if (absl::IsNotFound(pools[0].status())) return Overwritten();
  RETURN_IF_ERROR(pools[0].status());
  if (!pools[0]->suspect().empty()) {
    return absl::AbortedError("its live pool is suspect");
  }
  const Device device = pools[0]->device();
  pools[1] = device.is_host() ? pools[0] : OpenPart(rank, kCpuPart);
  ASSIGN_OR_RETURN(const auto copier, snapshot::Copier::Create(device));
  const std::span blocks = cell.commit.table->blocks();
  std::string_view cpu_bytes = cell.cpu_bytes;
  absl::Status status;
  for (size_t i = 0; i < blocks.size() && status.ok(); ++i) {
    const uint64_t bytes = blocks[i].bytes;
    if (checkpoint::IsInCell(blocks[i])) {
      if (into[i] != nullptr) cpu_bytes.copy(into[i], bytes);
      cpu_bytes.remove_prefix(std::min<uint64_t>(bytes, cpu_bytes.size()));
    } else if (into[i] != nullptr) {
      absl::StatusOr<Pool>& pool = pools[blocks[i].on_host ? 1 : 0];
      const absl::StatusOr<Tensor> home =
          pool.ok() ? pool->FindTensor(cell.stored->homes[i]) : pool.status();
      status = home.ok() && home->bytes() >= bytes
                   ? copier->Copy(into[i], home->data(), bytes)
                   : Overwritten();
    }
  }
  status.Update(copier->Wait());
  return status;
}

absl::StatusOr<JobCopy> JobReader::Fetch(state::CommitId id,
                                         const Request& request,
                                         bool buffered) {
  JobCopy copy;
  // Replicas have the same bytes, which are read once.
  std::map<std::pair<uint64_t, uint64_t>, char*> known;
  for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
    const Survey& survey = *ranks_[rank].survey;
    const std::shared_ptr<const checkpoint::Slot> slot = survey.SlotOf(id);
    const auto cell = std::ranges::find(
        survey.sealed(), id, [](const auto& each) { return each->commit.id; });
    checkpoint::Slot own = slot ? *slot : checkpoint::Slot{(*cell)->commit};
    const std::span blocks = own.commit.table->blocks();
    const auto key = [&](size_t i) {
      return std::pair(own.commit.sums[i].digest, blocks[i].bytes);
    };
    const std::vector<bool> wanted = WantedBlocks(*own.commit.table, request);
    std::vector<bool> needed = wanted;
    for (size_t i = 0; i < blocks.size(); ++i) {
      needed[i] = wanted[i] && !known.contains(key(i));
    }
    // The job has no copy of a shared block.
    std::vector<bool> borrowed(blocks.size());
    for (size_t i = 0; i < blocks.size(); ++i) {
      borrowed[i] = needed[i] && blocks[i].shared;
      if (borrowed[i]) needed[i] = false;
    }
    if (buffered || slot == nullptr) {
      own.blob = {};
      ASSIGN_OR_RETURN(own.memory, checkpoint::AllocateBlocks(
                                       *own.commit.table, own.data, needed));
    }
    std::vector<checkpoint::Move> moves;
    for (size_t i = 0; i < blocks.size(); ++i) {
      if (!needed[i]) {
        own.data[i] = nullptr;
      } else if (slot != nullptr && buffered) {
        moves.push_back({own.data[i], slot->data[i], blocks[i].bytes});
      }
    }
    RETURN_IF_ERROR(slot ? checkpoint::Upload(moves, Device::Host())
                         : FetchLive(rank, **cell, own.data));
    ASSIGN_OR_RETURN(const bool whole,
                     checkpoint::MatchesDigests(own.commit, own.data));
    if (!whole && slot != nullptr && slot->Unchanged()) {
      damaged_.emplace(rank, id);
      return absl::AbortedError("its host copy is damaged");
    }
    if (!whole) return Overwritten();
    RETURN_IF_ERROR(FetchShared(client_, options_.owner, borrowed, own));
    for (size_t i = 0; i < blocks.size(); ++i) {
      if (wanted[i])
        own.data[i] = known.emplace(key(i), own.data[i]).first->second;
    }
    copy.origin =
        ranks_[0].journal->header()->LineageAt(name_, own.commit.step);
    copy.ranks.push_back(std::move(own));
  }
  return copy;
}

absl::Status JobReader::Read(
    const Request& request,
    absl::FunctionRef<absl::Status(const JobCopy&)> use) {
  if (copies_.empty()) {
    ASSIGN_OR_RETURN(const JobCopy copy, ReadFormat1());
    return use(copy);
  }
  // Another tenant may not ask, and takes the copies that the job makes anyway.
  const auto ask = [this](uint64_t least, absl::Duration duration) {
    copies_[0].PostRequest(least, duration).IgnoreError();
  };
  const absl::Cleanup withdraw = [&] { ask(0, absl::ZeroDuration()); };
  // A job with long steps looks quiet, until it overwrites what is being read.
  bool overtaken = false;
  const auto attempt = [&](state::CommitId id, bool quiet) -> absl::Status {
    const bool buffered = request.buffered.value_or(!quiet || overtaken);
    ASSIGN_OR_RETURN(const JobCopy copy, Fetch(id, request, buffered));
    if (buffered) ask(0, absl::ZeroDuration());
    absl::Status used = use(copy);
    overtaken |= absl::IsAborted(used);
    return used;
  };
  const absl::Time deadline = absl::Now() + options_.timeout;
  uint64_t least = 0;  // The sequence number that the job was asked for.
  absl::Time asked = absl::InfinitePast();
  state::CommitId tried_live;
  absl::Time tried_live_at;
  absl::Status obstacle = absl::AbortedError("it made no host copy");
  for (absl::Duration pause = absl::Milliseconds(1);;
       pause = std::min(2 * pause, absl::Milliseconds(20))) {
    RETURN_IF_ERROR(Refresh());
    const absl::StatusOr<Candidate> newest = Choose(/*with_live=*/true);
    absl::Time committed = absl::InfinitePast();
    for (const auto& cell : ranks_[0].survey->sealed()) {
      committed = std::max(committed, cell->commit.time);
    }
    const bool closed = ranks_[0].journal->header()->attached_at == 0;
    const bool quiet = closed || absl::Now() - committed > kQuiet;
    if (!newest.ok() && quiet) return newest.status();
    if (newest.ok() &&
        (absl::Now() - asked > kHold / 3 || newest->id.sequence < least)) {
      ask(least = newest->id.sequence, kHold);
      asked = absl::Now();
    }
    std::optional<state::CommitId> id = FindSlot(least);
    if (!id && newest.ok()) {
      const bool tried = tried_live == newest->id;
      const bool without_slots = ranks_[0].survey->slots().empty() ||
                                 ranks_[0].journal->header()->host_copies == 0;
      if (!tried &&
          (quiet || without_slots || ranks_[0].survey->diverged_at())) {
        id = tried_live = newest->id;
        tried_live_at = absl::Now();
      } else if (tried && absl::Now() - tried_live_at > kQuiet) {
        // No usable commit has followed the change of the live copy.
        const absl::StatusOr<Candidate> older = Choose(/*with_live=*/false);
        if (older.ok()) id = older->id;
        // A job that has been closed will make none.
        if (!older.ok() && closed) return older.status();
      }
    }
    if (id) {
      obstacle = attempt(*id, quiet);
      if (!absl::IsAborted(obstacle)) return obstacle;
      asked = absl::InfinitePast();
    }
    if (absl::Now() > deadline) {
      return absl::DeadlineExceededError(absl::StrCat(
          "it gave no whole step in ", absl::FormatDuration(options_.timeout),
          ": ", obstacle.message()));
    }
    RETURN_IF_ERROR(snapshot::Report(options_.progress, 0, 0));
    absl::SleepFor(pause);
  }
}

}  // namespace gpumemd::resume
