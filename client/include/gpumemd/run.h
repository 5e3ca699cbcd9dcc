#ifndef GPUMEMD_RUN_H_
#define GPUMEMD_RUN_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "gpumemd/client.h"
#include "gpumemd/communicator.h"
#include "gpumemd/device.h"
#include "gpumemd/fused_optimizer.h"
#include "gpumemd/loss_scale.h"
#include "gpumemd/pool.h"
#include "gpumemd/state_table.h"
#include "gpumemd/tensor.h"

namespace gpumemd {

// A short way to a StateTable for a job that trains with FusedOptimizers, which
// the run then makes. A successor must give the same.
struct RunSpec {
  struct Trained {
    size_t weight = 0;  // An index into `weights`.
    uint32_t group = 0;
    // Whether a new job starts with the mask in force that it writes before
    // Begin. A successor need not match this.
    bool masked = false;
    // Remainders are int16; another master has the state's dtype.
    std::optional<MasterKind> master;
    bool momentum = true;                 // False saves SGD its first moment.
    std::optional<DType> gradient_dtype;  // By default the weight's.
    uint32_t replicas = 1;                // As Parameter::replicas.
    DType state_dtype = DType::kFloat32;
    bool scaled_state = false;  // For 16 bits; see StateArray::scales.
  };

  struct Optimizer {
    Rule rule = Rule::kAdam;
    std::vector<Trained> parameters;
  };

  // A weight that is this rank's part of a larger tensor. What goes past the
  // end of that is padding.
  struct Shard {
    size_t weight = 0;
    std::vector<int64_t> whole_shape;
    // Its first element in the whole's row-major order. Empty if it is not one
    // range of that; its snapshots then fit only the same ranks.
    std::optional<uint64_t> start;
  };

  std::vector<TensorSpec> weights;
  // Small tensors that forward changes, such as batch-norm statistics. Each
  // commit copies them.
  std::vector<TensorSpec> buffers;
  std::vector<Optimizer> optimizers;
  // As StateTable::settings.
  std::vector<std::pair<std::string, std::string>> settings;
  std::vector<Shard> shards;
};

struct RunOptions {
  // Gives up all the state that the job has. Like `go_back`, it applies once
  // for each launch, and not at its restarts: see docs/resume-start.md.
  bool fresh = false;
  // Waits for a live writer to end, and takes over from it.
  bool standby = false;
  // As PoolOptions::on_wait. It is called until Resume or Attach returns.
  std::function<bool(std::string_view reason)> on_wait;
  // The job's ranks, which all come back at the same step. Each has pools of
  // its own: NAME for rank 0, and NAME.rankR for the others. Resume, Open,
  // Attach, Begin, Commit and Finish are then collective.
  Communicator* group = nullptr;
  Stream stream = nullptr;
  // The step of a new job: 0, or that of a checkpoint of the program's own.
  uint64_t first_step = 0;
  // Snapshots that the job may start from: see snapshot.h. Of these, the pools
  // and the program's checkpoint, it takes the one that follows from all
  // others.
  std::vector<std::string> fallbacks;
  // Whether the first of those is the file that this job keeps up to date.
  bool first_fallback_is_own = false;
  // Given that snapshot's Recovery::state and snapshot_ranks, before any pool
  // is discarded for it. An error makes Resume fail on all ranks.
  std::function<absl::Status(std::string_view state, int ranks)> check_snapshot;
  // One commit in this many is copied to host memory. With 0 it is the least
  // that keeps copying under 0.5% of the time and under one core.
  uint64_t copy_every = 0;
  // False keeps the live copy alone, so a death inside an update needs a
  // snapshot. It needs `fallbacks`.
  bool host_copies = true;
  // The job's pools are deleted after this long without a process. It is set
  // when they are made.
  absl::Duration ttl = absl::InfiniteDuration();
  // Gives up all other state for the snapshot at this path; or, if the path is
  // empty, for the program's checkpoint.
  std::optional<std::string> go_back;
  // What Run::lineage() was when the program wrote its checkpoint, if known.
  std::string checkpoint_lineage;
  // Any text that changes with the program's settings. With no launcher, the
  // same `go_back` after a death is a restart unless this has changed.
  std::string fingerprint;
  // Resumes even a job that has no committed step, which is otherwise new. It
  // is for a program that has changed its tensors since Begin, and starts
  // again.
  bool keep_first_state = false;
  // Whether the user chose the checkpoint that `go_back` is for. If not, a
  // later one at a restart is taken for the program's newest, and for no new
  // request.
  bool checkpoint_is_named = false;
};

// What became of `fresh` or `go_back`. The values are those of the C ABI.
enum class RunRequest : int32_t { kNone, kApplied, kAppliedEarlier };

// The copy that a job came back from. The values are those of the C ABI.
enum class RunSource : int32_t { kNone, kLive, kHostCopy, kSnapshot };

// What Resume or Open found.
struct Recovery {
  // Whether the pools had the state. If not, call Begin; for a new job, fill in
  // its tensors first.
  bool resumed = false;
  RunSource source = RunSource::kNone;
  // How many steps the last process had committed beyond this one.
  uint64_t steps_lost = 0;
  // Why no copy with a later step, or nearer at hand, could be used.
  std::string lost;
  // The job had format 1, and was left inside a commit, which is now complete.
  bool repaired = false;
  // How many processes in a row ended at this step without calling Close.
  uint64_t deaths = 0;
  absl::Duration age;  // Since the commit.
  std::string state;   // As given to that commit.
  // If not empty, the snapshot that the tensors and `state` come from.
  std::string snapshot;
  int snapshot_ranks = 0;  // How many wrote it.
  RunRequest request = RunRequest::kNone;
  // One sentence on the request, for the user: the steps that were given up for
  // it, or why it does not apply again.
  std::string request_note;
};

// How the commits stand, as far as the GPU and the ranks have got with them.
struct RunProgress {
  // The newest step that is confirmed and finite on all ranks.
  uint64_t usable_step = 0;
  // The newest that all ranks also have a host copy of.
  std::optional<uint64_t> copied_step;
  // The commits from one host copy to the next.
  uint64_t copy_every = 0;
  // The step that made the state non-finite, here or in the process that this
  // one took over from.
  std::optional<uint64_t> diverged_at;
  // While this process's state is non-finite: the tensor and the steps at risk.
  std::string divergence;
  // While the daemon no longer keeps the job's pools: why, and what is at risk.
  std::string unprotected;
};

// Training state that outlives its process. The job's tensors lie in a durable
// pool, where the program changes them as it likes. Each commit takes their
// digests, and some commits are copied to host memory in the background. A
// successor gets the newest copy that matches a commit; docs/resume.md has the
// rules. Not thread-safe. Use one stream throughout, or order the streams
// yourself.
class Run {
 public:
  class Impl;

  static constexpr uint64_t kMaxStateBytes = uint64_t{256} << 20;

  // Opens the job `name`, and gives it the state of its newest usable commit.
  // A successor must give tensors and settings that the job has; those that the
  // job has added since follow them in table(). Memory that is named as a
  // tensor's `data` is filled in, or for a new job copied by Begin. A failure
  // loses no state.
  //
  //   FAILED_PRECONDITION  The table differs from the job's, the job has a live
  //                        writer, or none of its states follows from all
  //                        others.
  //   RESOURCE_EXHAUSTED   There is no room for the pool or the host copies.
  //   DATA_LOSS            No step has a usable copy on every rank: one has
  //                        lost its pools or changed its node, say, or their
  //                        number differs. No snapshot can take their place.
  //   ALREADY_EXISTS       This standby's job finished and needs no successor.
  static absl::StatusOr<Run> Resume(Client& client, std::string_view name,
                                    Device device, const StateTable& table,
                                    const RunOptions& options = {});
  static absl::StatusOr<Run> Resume(Client& client, std::string_view name,
                                    Device device, const RunSpec& spec,
                                    const RunOptions& options = {});

  // Resume in two halves, for a program whose tensors depend on what the job
  // has stored. After Open, recovery(), step() and table() tell what was found;
  // from a snapshot, the table is that of the rank that wrote Recovery::state.
  // Attach then takes the program's table, and compares nothing:
  //  - From the pools, a tensor keeps its values if its storage has a stored
  //    one's name and size. Any other starts undefined.
  //  - From a snapshot, it loads each tensor by name. The file must have all of
  //    them, and no others.
  static absl::StatusOr<Run> Open(Client& client, std::string_view name,
                                  Device device,
                                  const RunOptions& options = {});
  absl::Status Attach(StateTable table, Stream stream = nullptr);

  Run(Run&&) noexcept;
  Run& operator=(Run&&) noexcept;
  // Without Close or Finish, this counts as a death.
  ~Run();

  const Recovery& recovery() const;
  // The next step to do. Each commit adds one.
  uint64_t step() const;
  const StateTable& table() const;
  // Names the last commit and its history, in one line of text. Keep it in a
  // checkpoint of your own, for RunOptions::checkpoint_lineage. Call it from
  // Attach until the run ends.
  absl::StatusOr<std::string> lineage() const;

  // These may be called from Attach until Close or Finish. What they return
  // keeps the lease for as long as it is held.
  Pool pool() const;
  // The pool's memory of a tensor of the table; and all of its storage, as
  // bytes. No other tensor is given that memory while either is held.
  Tensor tensor(size_t index) const;
  Tensor storage(size_t index) const;
  // With indices into a RunSpec.
  Tensor weight(size_t index) const;
  Tensor buffer(size_t index) const;
  FusedOptimizer optimizer(size_t index) const;

  // Replaces the table, from the next commit on: for state that is made later,
  // or that changes its size. A storage that keeps its name and size keeps its
  // memory, and any other starts undefined. Not collective. It calls the daemon
  // unless the memory of earlier tables can be used again.
  absl::Status SetTable(StateTable table);
  // Replaces each tensor's StateTensor::data, and calls no daemon.
  absl::Status SetData(std::span<void* const> data);

  // Makes what the tensors hold now the state of step(), and waits until every
  // rank has a host copy of it. Call it before the first Commit unless
  // recovery().resumed; a successor may call it too, if it changes its state.
  absl::Status Begin(std::string_view state = {}, Stream stream = nullptr);

  // Call it before changing the tensors. It waits while a host copy is reading
  // them, which forward and backward have usually hidden. A program that does
  // not call it is as safe, but Commit then waits for each host copy.
  // Copies become rarer if `stream` runs out of work during that wait.
  absl::Status BeforeUpdate(Stream stream = nullptr);

  // UpdateLossScale, on the stream of the last commit.
  absl::Status UpdateLossScale(LossScale* state,
                               const LossScaleOptions& options);

  // Queues the digests of the tensors as they are at this point of `stream`,
  // and records `state`, which holds whatever else the job needs in order to go
  // on. It calls the daemon only if the table or `state` has outgrown its room.
  // It waits only when it is 8 commits ahead of the GPU or of another rank, or
  // for a host copy of tensors that change without BeforeUpdate.
  //
  //   UNAVAILABLE         An earlier commit was not confirmed: a rank has died,
  //                       or see PoisonRuns. None counts from there on.
  //   RESOURCE_EXHAUSTED  The host copies no longer fit. Nothing was committed.
  absl::Status Commit(std::string_view state = {}, Stream stream = nullptr);

  // With `wait`, once the GPU and the other ranks have passed every commit.
  absl::StatusOr<RunProgress> Progress(bool wait = false);

  // Has the last commit copied to host memory now, and waits for that: before a
  // change that the job may not survive. Collective.
  absl::Status Protect();

  // Both wait for the queued commits and end the run. Close keeps the pools for
  // a successor; Finish deletes them, though tensors in hand stay valid.
  absl::Status Close(Stream stream = nullptr);
  absl::Status Finish(Stream stream = nullptr);

  // For the library's own use.
  Impl& impl() const { return *impl_; }

 private:
  explicit Run(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

// Keeps the commits that are not confirmed yet from ever counting, in this
// process's open runs of several ranks on `device`. Call it before you abort an
// NCCL communicator of your own, since the kernels behind its collectives then
// run on partial sums. A Communicator does so itself. Thread-safe, and does not
// wait.
void PoisonRuns(Device device);

}  // namespace gpumemd

#endif  // GPUMEMD_RUN_H_
