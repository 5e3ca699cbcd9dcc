#ifndef GPUMEMD_RUN_H_
#define GPUMEMD_RUN_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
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
#include "gpumemd/tensor.h"

namespace gpumemd {

// What a job keeps. A successor must give the same.
struct RunSpec {
  // In elements, in memory order.
  struct Range {
    uint64_t start = 0;
    uint64_t size = 0;
  };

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
    // The part that this entry trains, if not all. A weight's fragments are
    // listed in order.
    std::optional<Range> fragment;
  };

  struct Optimizer {
    Rule rule = Rule::kAdam;
    std::vector<Trained> parameters;
    // The weights of which this rank trains only its fragments, if any, and
    // gets the rest from other ranks. See DistributedFusedAdam::Describe.
    std::vector<size_t> gathered;
  };

  // A weight that is this rank's part of a larger tensor. What goes past the
  // end of that is padding, and is left out of its Trained::fragment.
  struct Shard {
    size_t weight = 0;
    std::vector<int64_t> whole_shape;
    // Its first element in the whole's row-major order. Empty if it is not one
    // range of that; its snapshots then fit only the same ranks.
    std::optional<uint64_t> start;
  };

  // Changed by the optimizers alone, or never.
  std::vector<TensorSpec> weights;
  // Changed at will between commits, such as batch-norm statistics. Each
  // commit copies them.
  std::vector<TensorSpec> buffers;
  std::vector<Optimizer> optimizers;
  // Whatever else must match, as names and values: hyperparameters, say.
  std::vector<std::pair<std::string, std::string>> settings;
  std::vector<Shard> shards;
};

struct RunOptions {
  // Discards any state that the job has.
  bool fresh = false;
  // Waits for a live writer to end, and takes over from it.
  bool standby = false;
  // As PoolOptions::on_wait.
  std::function<bool(std::string_view reason)> on_wait;
  // The job's ranks, which all come back at the same step. Each has a pool of
  // its own: NAME for rank 0, and NAME.rankR for the others. Resume, Begin,
  // Commit and Finish are then collective.
  Communicator* group = nullptr;
  Stream stream = nullptr;
  // The step of a new job.
  uint64_t first_step = 0;
  // Snapshots to start from if the job has no whole step: see snapshot.h. Of
  // those that exist, the one with the highest step is taken. A job with
  // neither pools nor any of them is new.
  std::vector<std::string> fallbacks;
  // Whether the first of those is the file that this job keeps up to date.
  // Pools that the job has left behind then give way to a later step in it.
  bool first_fallback_is_own = false;
  // Given that snapshot's Recovery::state and snapshot_ranks, before any pool
  // is discarded for it. An error makes Resume fail on all ranks.
  std::function<absl::Status(std::string_view state, int ranks)> check_snapshot;
};

// What Resume found.
struct Recovery {
  // False for a new job: fill in its weights and buffers, then call Begin.
  bool resumed = false;
  // The last process was killed inside a commit, which is now complete.
  bool repaired = false;
  // How many processes in a row ended at this step without calling Close.
  uint64_t deaths = 0;
  absl::Duration age;  // Since the commit.
  std::string state;   // As given to that commit.
  std::string lost;    // Why the old state was discarded for the fallback.
  // If not empty, the snapshot that this new job was filled from, `state` too.
  // It needs only Begin.
  std::string snapshot;
  int snapshot_ranks = 0;  // How many wrote it.
};

// Training state in a durable pool, which changes one whole step at a time
// however the process ends. Not thread-safe. Use one stream throughout, or
// order the streams yourself.
//
// The pool's tensors are "weights/NAME" and "buffers/NAME", and for a trained
// weight "gradients/NAME", "masks/NAME", and where it has them "masters/NAME"
// and its first and second moments, "exp_avg/NAME" and "exp_avg_sq/NAME".
// Gradients are not state: a successor finds zeros.
class Run {
 public:
  class Impl;

  static constexpr uint64_t kMaxStateBytes = uint64_t{16} << 20;

  // Opens the durable pool `name` and brings it to a whole step, copying no
  // weight or moment. A failure leaves the state as it was.
  //
  //   FAILED_PRECONDITION  `spec` differs from the job's, or the job has a
  //                        live writer.
  //   DATA_LOSS            The state cannot be brought to a whole step: a
  //                        rank has lost its pool or changed its node, say, or
  //                        their number differs.
  //   ALREADY_EXISTS       This standby's job finished and needs no successor.
  static absl::StatusOr<Run> Resume(Client& client, std::string_view name,
                                    Device device, const RunSpec& spec,
                                    const RunOptions& options = {});

  Run(Run&&) noexcept;
  Run& operator=(Run&&) noexcept;
  ~Run();

  const Recovery& recovery() const;
  // The next step to do. Each commit adds one.
  uint64_t step() const;

  // These may be called until Close or Finish, with indices into the RunSpec.
  // What they return keeps the lease for as long as it is held.
  Pool pool() const;
  Tensor weight(size_t index) const;
  Tensor buffer(size_t index) const;
  FusedOptimizer optimizer(size_t index) const;

  // Makes what the pool holds now the state of the first step.
  absl::Status Begin(std::string_view state = {}, Stream stream = nullptr);

  // Stages UpdateLossScale, to follow the next commit's steps. Keep `state` in
  // a buffer.
  absl::Status UpdateLossScale(LossScale* state,
                               const LossScaleOptions& options);

  // Queues one transaction: what the optimizers have staged, the buffers, and
  // `state`, which holds whatever else the job needs in order to go on. The
  // staged gradients must stay unchanged until the stream gets there. Calls the
  // daemon only as Pool::YieldToReaders does, and waits for the GPU only
  // when 8 commits ahead of it.
  // With several ranks it also waits for their vote if a staged gradient is the
  // pool's own, which must not be overwritten if the vote fails.
  //
  //   UNAVAILABLE  A rank did not reach this commit or an earlier one, or see
  //                PoisonRuns. Nothing was applied from there on.
  absl::Status Commit(std::string_view state = {}, Stream stream = nullptr);

  // Zeroes the pool's gradients, for code that accumulates into them.
  absl::Status ClearGradients(Stream stream = nullptr);

  // Both wait for the queued commits and end the run. Close keeps the pool for
  // a successor; Finish deletes it, though tensors in hand stay valid.
  //
  //   FAILED_PRECONDITION  An update is staged and not committed.
  absl::Status Close(Stream stream = nullptr);
  absl::Status Finish(Stream stream = nullptr);

  // For the library's own use.
  Impl& impl() const { return *impl_; }

 private:
  explicit Run(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

// Disables the commits, queued and to come, of this process's open runs of
// several ranks on `device`. Call it before you abort an NCCL communicator of
// your own, or the commits behind its collectives would apply partial sums. A
// Communicator does so itself. Thread-safe, and does not wait.
void PoisonRuns(Device device);

}  // namespace gpumemd

#endif  // GPUMEMD_RUN_H_
