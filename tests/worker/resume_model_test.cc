// The choice of a copy and the ranks' rounds, against a model of a job whose
// ranks act and die in any order.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "client/worker/resume/choice.h"
#include "client/worker/resume/rounds.h"
#include "tests/support/checks.h"

namespace gpumemd::resume {
namespace {

using state::CommitId;

// The safeguards that the controls take away.
struct Safeguards {
  bool digests = true;
  bool confirmation = true;
  bool keep_common_slot = true;
  bool void_later_commits = true;
};

// A rank's tensors are one number here: after n right steps, n.
constexpr int64_t kWrong = -1;  // Torn, or stepped on an aborted collective.
constexpr int64_t kNaN = -2;

class ModelJob {
 public:
  ModelJob(size_t ranks, Safeguards safeguards, uint64_t seed)
      : ranks_(ranks), safeguards_(safeguards), random_(seed) {
    for (Rank& rank : ranks_) {
      rank.cells[rank.last] = {0, true};
      rank.slots[rank.last] = 0;
    }
  }

  // Returns the first broken promise, or nothing.
  std::string Play(int events) {
    for (int i = 0; i < events; ++i) {
      Rank& rank = ranks_[Below(ranks_.size())];
      const uint64_t event = Below(100);
      if (event < 40) {
        Advance(rank);
      } else if (event < 70) {
        HoldRound();
      } else if (event < 85) {
        HearVerdict(rank);
      } else if (event < 95) {
        EndCopy(rank);
      } else if (event < 96) {
        rank.held = Below(2) == 0 ? rank.slots.rbegin()->first : CommitId{};
      } else if (event < 97) {
        rank.aborted = true;
      } else if (std::string broken = KillAndResume(); !broken.empty()) {
        return broken;
      }
    }
    return "";
  }

  int from_live = 0;
  int from_slots = 0;

 private:
  struct Cell {
    int64_t value;
    bool usable = false;
  };
  struct Rank {
    int64_t live = 0;
    bool updating = false;
    bool aborted = false;
    CommitId last = {1, 1};
    std::map<CommitId, Cell> cells;
    std::map<CommitId, int64_t> slots;
    std::optional<CommitId> copying;
    CommitId held;
    std::optional<std::pair<CommitId, Verdict>> unheard;
  };

  uint64_t Below(uint64_t limit) { return random_() % limit; }

  // Half a step: the update begins, or it ends with its commit.
  void Advance(Rank& rank) {
    if (rank.last.sequence >= answered_ + 8) return;
    if (!std::exchange(rank.updating, !rank.updating)) {
      rank.live = kWrong;
      return;
    }
    const int64_t before = rank.cells[rank.last].value;
    rank.live = before < 0 ? before : before + 1;
    if (rank.aborted) rank.live = kWrong;
    if (Below(200) == 0) rank.live = kNaN;
    rank.last = {rank.last.sequence + 1, branch_};
    rank.cells[rank.last] = {rank.live, !safeguards_.confirmation};
  }

  void HoldRound() {
    const CommitId id = {answered_ + 1, branch_};
    std::vector<Answer> answers;
    for (Rank& rank : ranks_) {
      if (failed_ || rank.unheard || rank.last < id) return;
      Answer& answer =
          answers.emplace_back(Answer{.id = id,
                                      .aborted = rank.aborted,
                                      .diverged = rank.cells[id].value == kNaN,
                                      .busy = rank.copying.has_value()});
      size_t at = 0;
      for (const auto& [slot, value] : rank.slots) {
        answer.slots.at(at++) = {slot, slot == rank.held};
      }
    }
    const Verdict verdict = Combine(answers);
    failed_ = !verdict.confirmed();
    copy_due_ = Below(2) == 0;
    ++answered_;
    for (Rank& rank : ranks_) {
      rank.unheard = {id, verdict};
      rank.held = verdict.may_copy ? CommitId{} : rank.held;
    }
  }

  void HearVerdict(Rank& rank) {
    if (!rank.unheard) return;
    const auto [id, verdict] = *std::exchange(rank.unheard, std::nullopt);
    if (!verdict.usable()) return;
    rank.cells[id].usable = true;
    if (!copy_due_ || !verdict.may_copy) return;
    const CommitId kept = safeguards_.keep_common_slot
                              ? verdict.common
                              : rank.slots.rbegin()->first;
    std::erase_if(rank.slots, [&](auto& slot) { return slot.first != kept; });
    rank.copying = id;
  }

  void EndCopy(Rank& rank) {
    if (!rank.copying) return;
    const CommitId id = *std::exchange(rank.copying, std::nullopt);
    if (Below(4) == 0) return;  // It was spoilt.
    rank.slots[id] = rank.cells[id].value;
    const auto has = [&](Rank& each) { return each.slots.contains(id); };
    if (std::ranges::all_of(ranks_, has)) safe_ = std::max(safe_, id.sequence);
  }

  Holdings HoldingsOf(Rank& rank) const {
    std::map<CommitId, Candidate> found;
    for (const auto& [id, cell] : rank.cells) {
      if (id.sequence + 10 <= rank.cells.rbegin()->first.sequence) continue;
      found[id] = {id, id.sequence - 1,
                   !safeguards_.digests || cell.value == rank.live, false,
                   cell.usable};
    }
    for (const auto& [id, value] : rank.slots) {
      found[id] = {id, id.sequence - 1, found[id].live, true, true};
    }
    Holdings holdings = {.job = 7, .ranks = ranks_.size(), .begun = true};
    size_t at = 0;
    for (auto each = found.rbegin(); each != found.rend(); ++each) {
      if (at < holdings.candidates.size())
        holdings.candidates[at++] = each->second;
    }
    return holdings;
  }

  std::string KillAndResume() {
    std::vector<Holdings> all;
    all.reserve(ranks_.size());
    for (Rank& rank : ranks_) all.push_back(HoldingsOf(rank));
    const auto chosen = ChooseCommit(all);
    if (!chosen.ok() || !*chosen) return "no common step";
    const CommitId id = (*chosen)->id;
    if (id.sequence < safe_) return "an older step than all had copied";
    if (std::ranges::count(abandoned_, id) != 0) return "an abandoned step";
    for (size_t i = 0; i < ranks_.size(); ++i) {
      Rank& rank = ranks_[i];
      const bool live =
          std::ranges::find(all[i].candidates, id, &Candidate::id)->live;
      ++(live ? from_live : from_slots);
      if (!live) rank.live = rank.slots[id];
      if (std::cmp_not_equal(rank.live, id.sequence - 1)) return "wrong state";
      const auto later = [&](const auto& each) {
        if (each.first <= id) return false;
        abandoned_.push_back(each.first);
        return safeguards_.void_later_commits;
      };
      std::erase_if(rank.cells, later);
      std::erase_if(rank.slots, later);
      rank.cells[id] = {rank.live, true};
      rank = {.live = rank.live,
              .last = id,
              .cells = rank.cells,
              .slots = rank.slots};
    }
    answered_ = id.sequence;
    failed_ = false;
    ++branch_;
    return "";
  }

  std::vector<Rank> ranks_;
  Safeguards safeguards_;
  std::mt19937_64 random_;
  uint64_t branch_ = 1;
  uint64_t answered_ = 1;  // The sequence number of the last round.
  uint64_t safe_ = 1;      // The newest that all ranks have had in a slot.
  bool failed_ = false;
  bool copy_due_ = false;
  std::vector<CommitId> abandoned_;
};

std::map<std::string, int> BrokenPromises(Safeguards safeguards) {
  std::map<std::string, int> broken;
  for (uint64_t seed = 0; seed < 600; ++seed) {
    ++broken[ModelJob(2 + seed % 3, safeguards, seed).Play(1500)];
  }
  broken.erase("");
  return broken;
}

TEST(ResumeModelTest, EveryKillLeavesOneRightStepOnAllRanks) {
  EXPECT_THAT(BrokenPromises({}), testing::IsEmpty());
  ModelJob job(2, {}, 1);
  ASSERT_EQ(job.Play(20'000), "");
  EXPECT_GT(job.from_live, 20);
  EXPECT_GT(job.from_slots, 20);
}

TEST(ResumeModelTest, EachSafeguardIsNeeded) {
  EXPECT_GT(BrokenPromises({.digests = false})["wrong state"], 0);
  EXPECT_GT(BrokenPromises({.confirmation = false})["wrong state"], 0);
  EXPECT_GT(BrokenPromises({.keep_common_slot = false})["no common step"], 0);
  EXPECT_GT(BrokenPromises({.void_later_commits = false})["an abandoned step"],
            0);
}

Answer WithSlots(uint64_t first, uint64_t second) {
  return {.id = {30, 1},
          .slots = {{{{first, first != 0 ? 1U : 0}},
                     {{second, second != 0 ? 1U : 0}}}}};
}

TEST(RoundTest, ARankKeepsTheSlotThatAllHave) {
  std::vector answers = {WithSlots(10, 20), WithSlots(10, 0)};
  EXPECT_EQ(Combine(answers).common, (CommitId{10, 1}));
  EXPECT_TRUE(Combine(answers).may_copy);
  answers[0].slots[0].held = true;
  EXPECT_TRUE(Combine(answers).may_copy);
  answers[0].slots[1].held = true;
  EXPECT_FALSE(Combine(answers).may_copy);
}

TEST(RoundTest, RanksThatMeanDifferentCommitsConfirmNothing) {
  std::vector answers = {WithSlots(10, 20), WithSlots(10, 20)};
  EXPECT_TRUE(Combine(answers).usable());
  answers[1].purpose = 2;
  EXPECT_FALSE(Combine(answers).confirmed());
}

TEST(IntervalTest, IsTheLeastThatKeepsCopyingCheap) {
  const absl::Duration step = absl::Milliseconds(100);
  const absl::Duration reading = absl::Milliseconds(50);
  // Hidden behind the step, a copy costs 1.7 ms, and 0.5 ms a step is allowed.
  EXPECT_EQ(IntervalFor({.reading = reading}, step, {}), 4);
  EXPECT_EQ(IntervalFor({.reading = reading, .stalled = reading / 5}, step, {}),
            24);
  EXPECT_EQ(
      IntervalFor({.reading = reading, .cpu = absl::Seconds(0.95)}, step, {}),
      10);
  EXPECT_EQ(IntervalFor({.reading = reading, .in_commit = reading}, step, {}),
            104);
  EXPECT_EQ(IntervalFor({.cpu = absl::Milliseconds(8)}, step, 4), 5);
  EXPECT_EQ(IntervalFor({}, absl::Seconds(10), {}), 1);
}

Holdings RankAt(uint64_t step) {
  return {.candidates = {{{{step + 1, 1}, step, true, false, true}}},
          .job = 7,
          .ranks = 2,
          .begun = true};
}

TEST(ChoiceTest, TellsLostPoolsFromAJobThatWasBeingDeleted) {
  const auto choose = [](std::vector<Holdings> ranks) {
    return ChooseCommit(ranks);
  };
  const Holdings live = RankAt(4);
  Holdings condemned = live;
  condemned.discarding = true;
  Holdings stranger = live;
  stranger.job = 8;
  EXPECT_EQ(choose({live, live}).value()->step, 4);
  EXPECT_FALSE(choose({condemned, {}}).value());
  EXPECT_FALSE(choose({live, condemned}).value());
  constexpr auto kLost = absl::StatusCode::kDataLoss;
  EXPECT_TRUE(Fails(choose({live, {}}), kLost, "rank 1 has no state"));
  EXPECT_TRUE(Fails(choose({live, RankAt(5)}), kLost, "rank 1 has step 5"));
  EXPECT_TRUE(Fails(choose({live, stranger}), kLost, "two different jobs"));
  EXPECT_TRUE(
      Fails(choose({condemned, stranger}), kLost, "two different jobs"));
  EXPECT_TRUE(Fails(choose({live}), kLost, "was 2 and is now 1"));
}

}  // namespace
}  // namespace gpumemd::resume
