#include "client/worker/resume/rounds.h"

#include <algorithm>
#include <cmath>

namespace gpumemd::resume {
namespace {

constexpr double kShareOfTime = 0.005;
// How much a GPU slows down while it is being read.
constexpr double kSlowdown = 0.03;
// Before a copy the host waits for its round, and loses its lead on the GPU.
constexpr absl::Duration kRoundCost = absl::Microseconds(200);

bool HasSlot(const Answer& rank, state::CommitId id) {
  return std::ranges::count(rank.slots, id, &Answer::Slot::id) != 0;
}

// A rank keeps the common slot, or else its newest, and gives up the other.
bool MayGiveUpSlot(const Answer& rank, state::CommitId common) {
  const state::CommitId kept =
      common.sequence != 0 ? common
                           : std::max(rank.slots[0].id, rank.slots[1].id);
  return std::ranges::none_of(rank.slots, [&](const Answer::Slot& slot) {
    return slot.held && slot.id != kept;
  });
}

}  // namespace

Verdict Combine(std::span<const Answer> ranks) {
  Verdict verdict;
  for (const Answer::Slot& slot : ranks[0].slots) {
    const auto has = [&](const Answer& rank) { return HasSlot(rank, slot.id); };
    if (std::ranges::all_of(ranks, has)) {
      verdict.common = std::max(verdict.common, slot.id);
    }
  }
  for (int i = static_cast<int>(ranks.size()) - 1; i >= 0; --i) {
    const Answer& rank = ranks[i];
    verdict.in_step &=
        rank.id == ranks[0].id && rank.purpose == ranks[0].purpose;
    if (rank.aborted) verdict.aborted_rank = i;
    if (rank.diverged) verdict.diverged_rank = i;
    verdict.may_copy &= !rank.busy && MayGiveUpSlot(rank, verdict.common);
    verdict.wants_copy |= rank.wants_copy;
    verdict.interval = std::max(verdict.interval, rank.interval);
  }
  return verdict;
}

uint64_t IntervalFor(const CopyCost& cost, absl::Duration step,
                     std::optional<int> cores) {
  if (step <= absl::ZeroDuration()) return 1;
  absl::Duration lost = kRoundCost;
  if (cores) {
    lost += cost.stalled + cost.cpu / *cores;
  } else {
    lost += std::max(cost.in_commit, cost.stalled) + kSlowdown * cost.reading;
  }
  const double steps = std::max(absl::FDivDuration(lost, kShareOfTime * step),
                                absl::FDivDuration(cost.cpu, step));
  return static_cast<uint64_t>(std::clamp(std::ceil(steps), 1.0, 1e6));
}

}  // namespace gpumemd::resume
