#ifndef GPUMEMD_CLIENT_WORKER_RESUME_OPENING_H_
#define GPUMEMD_CLIENT_WORKER_RESUME_OPENING_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/worker/resume/confirmer.h"
#include "client/worker/resume/fallback.h"
#include "client/worker/resume/job_pools.h"
#include "client/worker/resume/live_copy.h"
#include "client/worker/resume/ranks.h"
#include "client/worker/resume/sources.h"
#include "client/worker/resume/standby_view.h"
#include "client/worker/resume/survey.h"
#include "client/worker/state/digester.h"
#include "gpumemd/run.h"

namespace gpumemd::resume {

// What one rank holds of a job. Later members use earlier ones.
struct Job {
  // Collective. Says in every journal that the job is being deleted, so that no
  // kill brings a part of it back; then deletes the pools that no rank holds.
  absl::Status Condemn();

  Client client;
  std::string name;
  Device device;
  RunOptions options;
  std::function<void()> before_unmap;  // See LiveCopy.
  Ranks ranks;                         // Over a side channel.
  std::unique_ptr<JobPools> pools;
  std::unique_ptr<checkpoint::Journal> journal;
  std::unique_ptr<LiveCopy> live;
  std::optional<state::Digester> digester;
};

// Finds the state that a job starts from, and makes way for it. Every call is
// collective, and fails on all ranks or on none.
class Opening {
 public:
  // What the run starts with.
  struct Found {
    LiveCommit commit;  // Empty unless it comes from the pools.
    std::vector<std::shared_ptr<checkpoint::Slot>> slots;
    std::optional<uint64_t> diverged_at;
  };

  explicit Opening(Job& job) : job_(job) {}

  // Leases the pools and chooses a copy. One in the pools is made the live
  // copy. No state that could still be used is changed.
  absl::Status Open(const Ranks& group);

  const Recovery& recovery() const { return recovery_; }
  uint64_t step() const { return step_; }
  bool found_format1() const { return format1_; }
  std::optional<uint64_t> diverged_at() const { return diverged_at_; }
  // Null for a new job.
  std::shared_ptr<const state::Table> table() const;
  const Placement* placement() const { return chosen_.placement.get(); }
  Fallback& fallback() { return *fallback_; }
  // The file that the job keeps, if it holds a commit of the job's history.
  // After Settle.
  std::optional<state::Lineage> OwnFile() const;

  // For a job that does not come from its pools: checks that a snapshot fits
  // `table`, and only then replaces the pools with empty ones.
  absl::Status MakeWay(const state::Table& table, const SharedHomes& shared);
  // For a job that does: checks that the program has the shared weights of the
  // commit that was chosen. Not collective.
  absl::Status TakeShared(const state::Table& table, const SharedHomes& shared);
  // Voids all later commits, and starts a new branch.
  absl::StatusOr<Found> Settle();

 private:
  absl::Status Lease(const Ranks& group);
  absl::Status OpenJournal();
  absl::Status RequireSameOptions();
  absl::Status Inspect();
  absl::Status Migrate();
  absl::Status WriteMigrated(uint64_t sequence);
  absl::Status CheckLive();
  // Takes nothing if another source is to be taken. DATA_LOSS if the pools have
  // had state, and give none.
  absl::Status TakeFromPools();
  // Whether this rank's copy of the commit is whole. A slot that is not is
  // dropped.
  absl::StatusOr<bool> CheckCopy(const Candidate& candidate);
  // Fills the live copy from the slot, and checks its digests there. ABORTED
  // if they differ.
  absl::StatusOr<std::shared_ptr<const Placement>> Upload(
      const checkpoint::Slot& slot);
  absl::Status Restore(const checkpoint::Slot& slot);
  void TakeLive(state::CommitId id);
  absl::Status Describe();
  // Decides among all sources, where the pools of these ranks are not taken.
  absl::Status StartElsewhere(const absl::Status& loss);
  absl::Status ResetPools();

  Job& job_;
  // It stays until the run ends, since unpinning would hold up training.
  std::optional<StandbyView> view_;
  // Where the view has the slot that was last checked, if it is whole there.
  std::optional<std::vector<char*>> in_view_;
  // Set if that check has put the slot into the live copy.
  std::shared_ptr<const Placement> uploaded_;
  std::optional<Fallback> fallback_;
  std::optional<Survey> survey_;
  std::optional<Sources> sources_;
  Start start_;
  std::vector<Holdings> all_;
  // The sealed commits that the live copy matches.
  std::vector<LiveCommit> matching_;
  std::string why_not_live_;
  LiveCommit chosen_;

  Recovery recovery_;
  uint64_t step_ = 0;
  bool format1_ = false;
  std::optional<uint64_t> diverged_at_;
};

}  // namespace gpumemd::resume

#endif  // GPUMEMD_CLIENT_WORKER_RESUME_OPENING_H_
