#ifndef GPUMEMD_CLIENT_WORKER_RESUME_TRANSACTOR_H_
#define GPUMEMD_CLIENT_WORKER_RESUME_TRANSACTOR_H_

#include <array>
#include <cstdint>
#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/worker/backend/backend.h"
#include "client/worker/optimizer/fused_optimizer_impl.h"
#include "client/worker/resume/copy_list.h"
#include "client/worker/resume/election.h"
#include "client/worker/resume/layout.h"
#include "client/worker/resume/ranks.h"
#include "client/worker/resume/record.h"

namespace gpumemd {

// The commit protocol of docs/resume.md, and its recovery, on a mapped run.
class Transactor {
 public:
  // One back end for the run and one for each optimizer, so that each has an
  // upload ring of its own.
  struct Backends {
    static absl::StatusOr<Backends> Create(Device device, size_t optimizers);

    std::unique_ptr<Backend> run;
    std::vector<std::unique_ptr<Backend>> optimizers;
  };

  static absl::StatusOr<std::unique_ptr<Transactor>> Create(Pool pool,
                                                            RunLayout layout,
                                                            Backends backends,
                                                            Stream stream);
  ~Transactor();

  // Collective. From now on commits are decided together with these ranks.
  absl::Status Join(const Ranks& ranks, Stream stream);

  Pool& pool() { return pool_; }
  const RunLayout& layout() const { return layout_; }
  const std::shared_ptr<FusedOptimizer::Impl>& optimizer(size_t index) const {
    return optimizers_[index];
  }
  // Of the last commit queued or recovered.
  const Record& last_record() const { return last_record_; }
  bool HasStagedWork() const;
  void StageLossScale(kernels::LossScale* state,
                      const kernels::LossScaleOptions& options) {
    loss_scales_.emplace_back(state, options);
  }

  absl::Status RefuseCapture(Stream stream);

  // Queues commit number `sequence`. After a failure, make no other.
  absl::Status Commit(uint64_t sequence, std::string_view state, Stream stream);

  // Brings the pool to the state that follows `record`, which some rank had
  // decided. May be killed and repeated.
  absl::Status Recover(const Control& found, const Record& record,
                       Stream stream);

  absl::Status ClearGradients(Stream stream) const;
  absl::Status Store(uint64_t Control::* word, uint64_t value,
                     Stream stream) const;
  // Makes the stream wait for what the last commit has started on others.
  absl::Status Settle(Stream stream);
  absl::Status Synchronize(Stream stream);

 private:
  Transactor(Pool pool, RunLayout layout, std::unique_ptr<Backend> backend);

  kernels::Gate gate() const { return election_ ? election_->gate() : nullptr; }
  bool StagesPoolGradients() const;
  absl::Status KeepRecord(const Record& record, Stream stream);
  absl::Status Prepare(const Record& record, Stream stream);
  absl::Status CarryOut(const Record& record, Stream stream);

  // First, so that it is still mapped while the others wait for the device.
  Pool pool_;
  RunLayout layout_;
  std::unique_ptr<Backend> backend_;
  // These two only for several ranks.
  std::unique_ptr<Election> election_;
  Scratch record_staging_;
  Record last_record_;
  std::vector<std::shared_ptr<FusedOptimizer::Impl>> optimizers_;
  std::vector<std::pair<kernels::LossScale*, kernels::LossScaleOptions>>
      loss_scales_;
  std::array<CopyList, 2> save_buffers_;
  std::array<CopyList, 2> restore_buffers_;
  CopyList clear_gradients_;
};

}  // namespace gpumemd

#endif  // GPUMEMD_CLIENT_WORKER_RESUME_TRANSACTOR_H_
