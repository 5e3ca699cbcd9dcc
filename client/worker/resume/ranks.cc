#include "client/worker/resume/ranks.h"

#include <algorithm>
#include <cstring>
#include <random>
#include <string>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "platform/status_macros.h"

namespace gpumemd {
namespace {

std::string Position(const Control& rank, uint64_t sequence) {
  return sequence == 0 ? "no state"
                       : absl::StrCat("step ", rank.first_step + sequence - 1);
}

// Whether the job was killed while its ranks were deleting their pools.
bool WasFinishing(std::span<const Control> ranks) {
  const auto gone = [](const Control& rank) { return rank.decided == 0; };
  return std::ranges::any_of(ranks, gone) &&
         std::ranges::all_of(ranks, [&](const Control& rank) {
           return gone(rank) || rank.attached_at == kFinishing;
         });
}

}  // namespace

absl::StatusOr<uint64_t> CommitToRecover(std::span<const Control> ranks) {
  if (WasFinishing(ranks)) return 0;
  const Control& ahead =
      *std::ranges::max_element(ranks, {}, &Control::decided);
  const uint64_t target = ahead.decided;
  if (target == 0) return 0;
  for (const Control& rank : ranks) {
    if (rank.decided - rank.committed > 1) {
      return absl::DataLossError("its control words have been overwritten");
    }
    if (rank.decided != 0 && rank.ranks != ranks.size()) {
      return absl::DataLossError(absl::StrCat("the number of ranks was ",
                                              rank.ranks, " and is now ",
                                              ranks.size()));
    }
  }
  for (size_t i = 0; i < ranks.size(); ++i) {
    const Control& rank = ranks[i];
    if (rank.prepared != 0 && rank.job != ahead.job) {
      return absl::DataLossError(
          absl::StrCat("ranks ", i, " and ", &ahead - ranks.data(),
                       " have pools of two different jobs of this name"));
    }
    const bool can_follow =
        rank.prepared == target && rank.committed + 1 == target;
    if (rank.decided == target || can_follow) continue;
    return absl::DataLossError(
        absl::StrCat("rank ", i, " has ", Position(rank, rank.committed),
                     " where another has ", Position(ahead, target)));
  }
  return target;
}

Ranks::Ranks(const Communicator* group) {
  if (group != nullptr && group->size() > 1) group_ = *group;
}

absl::Status Ranks::Agree(const absl::Status& own) const {
  if (!group_) return own;
  std::string said;
  if (!own.ok()) {
    said = static_cast<char>(own.code()) + std::string(own.message());
  }
  ASSIGN_OR_RETURN(const auto all, group_->AllGatherBytes(said));
  for (size_t i = 0; i < all.size(); ++i) {
    if (all[i].empty()) continue;
    const bool everywhere = std::ranges::count(all, all[i]) == std::ssize(all);
    return {static_cast<absl::StatusCode>(all[i][0]),
            (everywhere ? "" : absl::StrCat("on rank ", i, ", ")) +
                all[i].substr(1)};
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::string>> Ranks::GatherBytes(
    std::string_view own) const {
  if (!group_) return std::vector{std::string(own)};
  return group_->AllGatherBytes(own);
}

absl::StatusOr<std::vector<Control>> Ranks::Gather(const Control& own) const {
  ASSIGN_OR_RETURN(const auto all, GatherBytes(BytesOf(own)));
  std::vector<Control> controls(all.size());
  for (size_t i = 0; i < all.size(); ++i) {
    if (all[i].size() != sizeof(Control)) {
      return absl::FailedPreconditionError(absl::StrCat(
          "rank ", i, " is not resuming, or has another version of gpumemd"));
    }
    std::memcpy(&controls[i], all[i].data(), sizeof(Control));
  }
  return controls;
}

absl::StatusOr<absl::Time> Ranks::TimeOfFirst(absl::Time own) const {
  ASSIGN_OR_RETURN(const auto all,
                   GatherBytes(absl::StrCat(absl::ToUnixNanos(own))));
  int64_t nanos = 0;
  return absl::SimpleAtoi(all[0], &nanos) ? absl::FromUnixNanos(nanos) : own;
}

absl::StatusOr<uint64_t> Ranks::Draw() const {
  std::random_device random;
  const uint64_t high = random();
  ASSIGN_OR_RETURN(const auto all, Gather({.job = high << 32 | random()}));
  return all[0].job;
}

}  // namespace gpumemd
