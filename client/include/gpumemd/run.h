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
  struct Trained {
    size_t weight = 0;  // An index into `weights`.
    uint32_t group = 0;
    // Whether a new job starts with the mask in force that it writes before
    // Begin. A successor need not match this.
    bool masked = false;
    // For 16-bit weights: a float32 master, or int16 remainders.
    std::optional<MasterKind> master;
    bool momentum = true;                 // False saves SGD its first moment.
    std::optional<DType> gradient_dtype;  // By default the weight's.
    uint32_t replicas = 1;                // As Parameter::replicas.
  };

  struct Optimizer {
    Rule rule = Rule::kAdam;
    std::vector<Trained> parameters;
  };

  // Changed by the optimizers alone, or never.
  std::vector<TensorSpec> weights;
  // Changed at will between commits, such as batch-norm statistics. Each
  // commit copies them.
  std::vector<TensorSpec> buffers;
  std::vector<Optimizer> optimizers;
  // Whatever else must match, as names and values: hyperparameters, say.
  std::vector<std::pair<std::string, std::string>> settings;
};

struct RunOptions {
  // Discards any state that the job has.
  bool fresh = false;
  // Waits for a live writer to end, and takes over from it.
  bool standby = false;
  // As PoolOptions::on_wait.
  std::function<bool(std::string_view reason)> on_wait;
  // For data-parallel ranks, each with a run of its own and all with the same
  // reduced gradients: all then come back at the same step. Each commit waits
  // until every rank has reached it. Must outlive the run.
  Communicator* group = nullptr;
  Stream stream = nullptr;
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
  //   DATA_LOSS            The state cannot be brought to a whole step.
  //   ALREADY_EXISTS       This standby's job finished and needs no successor.
  static absl::StatusOr<Run> Resume(Client& client, std::string_view name,
                                    Device device, const RunSpec& spec,
                                    const RunOptions& options = {});

  Run(Run&&) noexcept;
  Run& operator=(Run&&) noexcept;
  ~Run();

  const Recovery& recovery() const;
  // The next step to do, which is the number of commits so far.
  uint64_t step() const;

  // These may be called until Close or Finish, with indices into the RunSpec.
  // What they return keeps the lease for as long as it is held.
  Pool pool() const;
  Tensor weight(size_t index) const;
  Tensor buffer(size_t index) const;
  FusedOptimizer optimizer(size_t index) const;

  // Makes what the pool holds now the state of step 0.
  absl::Status Begin(std::string_view state = {}, Stream stream = nullptr);

  // Stages UpdateLossScale, to follow the next commit's steps. Keep `state` in
  // a buffer.
  absl::Status UpdateLossScale(LossScale* state,
                               const LossScaleOptions& options);

  // Queues one transaction: what the optimizers have staged, the buffers, and
  // `state`, which holds whatever else the job needs in order to go on. The
  // staged gradients must stay unchanged until the stream gets there. Makes no
  // call to the daemon, and waits for the GPU only when 8 commits ahead of it.
  absl::Status Commit(std::string_view state = {}, Stream stream = nullptr);

  // Zeroes the pool's gradients, for code that accumulates into them.
  absl::Status ClearGradients(Stream stream = nullptr);

  // Both wait for the queued commits and end the run. Close keeps the pool for
  // a successor; Finish deletes it, though tensors in hand stay valid.
  //
  //   FAILED_PRECONDITION  An update is staged and not committed.
  absl::Status Close(Stream stream = nullptr);
  absl::Status Finish(Stream stream = nullptr);

 private:
  explicit Run(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace gpumemd

#endif  // GPUMEMD_RUN_H_
