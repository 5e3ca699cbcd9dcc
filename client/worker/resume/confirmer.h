#ifndef GPUMEMD_CLIENT_WORKER_RESUME_CONFIRMER_H_
#define GPUMEMD_CLIENT_WORKER_RESUME_CONFIRMER_H_

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/worker/checkpoint/slots.h"
#include "client/worker/collectives/poison.h"
#include "client/worker/resume/live_copy.h"
#include "client/worker/resume/ranks.h"
#include "client/worker/resume/rounds.h"
#include "client/worker/resume/worker_thread.h"
#include "gpumemd/run.h"

namespace gpumemd::resume {

// A commit, with the memory that it was taken of.
struct LiveCommit {
  std::shared_ptr<checkpoint::Cell> cell;
  std::shared_ptr<const Placement> placement;
};

// What follows a commit, off the training thread. One thread waits for the
// device to pass each commit and holds the ranks' round on it. Another copies
// some commits to a slot. The public calls are for the training thread.
//
// All ranks must copy the same commits, and each must know which while it
// issues them. So the round of one copy fixes the next, and the training thread
// waits for that round anyway before it changes the tensors. Any other round
// can ask for a copy only so far ahead that no rank has got there.
class Confirmer {
 public:
  // The slot is not overwritten while it is held.
  using Copied = absl::StatusOr<std::shared_ptr<const checkpoint::Slot>>;

  struct Options {
    Device device;
    uint64_t copy_every = 0;
    bool host_copies = true;
    // The commit that the job came back at, if any.
    std::shared_ptr<checkpoint::Cell> found;
    std::optional<uint64_t> diverged_at;
  };

  // The journal and the slots must outlive it.
  static absl::StatusOr<std::unique_ptr<Confirmer>> Create(
      checkpoint::Journal& journal, checkpoint::Slots& slots, Ranks ranks,
      Options options);
  // Gives queued commits a moment, and then gives them up.
  ~Confirmer();

  // OK until a round or the device has failed.
  absl::Status status();
  RunProgress progress();

  // Has the slots' memory made ready, after it was reserved.
  void PrepareSlots();

  // Takes a commit whose sums are queued. A `first` one is not copied unless
  // asked for. `guarded` says whether the program calls AwaitReads before it
  // changes the tensors; if not, this waits in its place.
  absl::Status Submit(LiveCommit commit, bool first, bool guarded);
  // Collective. Copies the last commit submitted or found. If `readable` is an
  // error, that is the result unless a slot has the commit already.
  std::shared_future<Copied> Demand(LiveCommit commit, bool guarded,
                                    absl::Status readable);
  // Collective. OK once every rank has that commit in a slot.
  absl::Status AwaitCommon(state::CommitId id);

  // Waits until no copy will read the live tensors any more. The wait costs
  // nothing for as long as the device has work on `training`.
  void AwaitReads(std::optional<Stream> training = std::nullopt);
  // Waits for all rounds.
  absl::Status AwaitRounds();
  // The same, and for the copy that is under way. Nothing more is prepared.
  absl::Status Stop();

 private:
  enum class Purpose : uint64_t { kCommit, kCommitAndCopy, kDemand, kReport };

  // A copy that may still read the live tensors.
  struct Reading {
    bool volatile_done = false;
    bool all_done = false;
    bool guarded = true;
    absl::Time stalled_since = absl::InfiniteFuture();
  };

  struct Task {
    Purpose purpose;
    LiveCommit commit;
    std::shared_ptr<Reading> reading;
    std::shared_ptr<std::promise<Copied>> result;
    absl::Status readable;
  };

  Confirmer(checkpoint::Journal& journal, checkpoint::Slots& slots, Ranks ranks,
            Options options);

  void Post(Task task);
  void AwaitUnguardedPart(Reading& reading);
  void Fail(const absl::Status& status);
  void Deliver(const Task& task, Copied copied);
  // Runs a part of a task. An exception fails the run instead of the process.
  void Attempt(const Task& task, absl::FunctionRef<void()> part);

  // On the thread of the rounds.
  void Serve(const Task& task);
  absl::Status AwaitDevice(checkpoint::Cell& cell);
  void AwaitFreeSlot(const Task& task);
  Answer Prepare(const Task& task, bool diverged);
  absl::StatusOr<Verdict> HoldRound(const Answer& own);
  void Judge(const Task& task, const Verdict& verdict, const std::string& own);
  void Schedule(const Task& task, const Verdict& verdict);
  void NoteCommon(state::CommitId common);
  // On the copying thread.
  void Copy(const Task& task, state::CommitId keep);

  checkpoint::Journal& journal_;
  checkpoint::Slots& slots_;
  Ranks ranks_;
  const Options options_;
  std::unique_ptr<snapshot::Copier> probe_;  // Learns of a fault of the device.
  uint32_t aborted_ = 0;
  PoisonTarget poison_;
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> preparing_stopped_ = false;

  // Only the thread of the rounds uses these.
  std::shared_ptr<checkpoint::Cell> last_usable_;
  absl::Time planned_at_;  // When the last planned copy was due.
  uint64_t planned_sequence_ = 0;
  absl::Duration planned_gap_;

  std::mutex mutex_;
  std::condition_variable changed_;
  absl::Status failure_;
  size_t rounds_left_ = 0;
  uint64_t submitted_ = 0;  // A sequence number, as is the next.
  uint64_t next_copy_ = 0;
  std::vector<std::shared_ptr<Reading>> readings_;
  std::vector<std::weak_ptr<const checkpoint::Slot>> holds_;
  state::CommitId common_;
  CopyCost cost_;
  bool spoilt_ = false;
  RunProgress progress_;

  // Last, since they use all the rest. The first is posted to by the second.
  WorkerThread copying_{"gpumemd-copy"};
  WorkerThread rounds_{"gpumemd-confirm"};
};

}  // namespace gpumemd::resume

#endif  // GPUMEMD_CLIENT_WORKER_RESUME_CONFIRMER_H_
