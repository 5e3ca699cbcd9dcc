#ifndef GPUMEMD_CLIENT_WORKER_RESUME_RUN_IMPL_H_
#define GPUMEMD_CLIENT_WORKER_RESUME_RUN_IMPL_H_

#include <unistd.h>

#include <cstdint>
#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "client/worker/checkpoint/slots.h"
#include "client/worker/resume/confirmer.h"
#include "client/worker/resume/opening.h"
#include "client/worker/resume/spec_job.h"
#include "gpumemd/run.h"

namespace gpumemd {

// A run from Attach on. Until then the work is an Opening's.
class Run::Impl {
 public:
  Impl(Client client, std::string_view name, Device device,
       const RunOptions& options);
  ~Impl();

  // These two are collective, and fail on all ranks or on none.
  absl::Status Open();
  absl::Status Attach(StateTable table, Stream stream);

  absl::Status SetTable(StateTable table);
  absl::Status SetData(std::span<void* const> data);
  absl::Status Begin(std::string_view state, Stream stream);
  absl::Status Commit(std::string_view state, Stream stream);
  absl::Status BeforeUpdate(Stream stream);
  absl::StatusOr<RunProgress> Progress(bool wait);
  absl::Status Protect();
  absl::Status End(bool delete_pools, Stream stream);

  // OK from Attach until the run ends.
  absl::Status CheckAttached() const;
  // OK once it also has a commit.
  absl::Status CheckBegun() const;
  // Collective. With `wait`, it returns once the live tensors have been read.
  std::shared_future<resume::Confirmer::Copied> CopyLastCommit(bool wait);

  // Takes note of a snapshot that is now whole on disk.
  void NoteSnapshot(const std::string& path, uint64_t step, absl::Time time);

  resume::Job& job() { return job_; }
  // The caller's own, for the training thread.
  const resume::Ranks& group() const { return group_; }
  const Recovery& recovery() const { return recovery_; }
  uint64_t step() const { return step_; }
  const state::Table& table() const { return *table_; }
  const resume::Placement& placement() const { return *placement_; }
  // That of the last commit.
  std::shared_ptr<const resume::Placement> committed_placement() const {
    return last_.placement;
  }
  // Whether the state that was found had format 1.
  bool found_format1() const { return opening_->found_format1(); }
  Stream last_stream() const { return stream_; }
  bool inherited() const { return getpid() != process_; }

  // For a run that was made from a RunSpec.
  std::unique_ptr<resume::SpecJob> spec_job;
  // Each is called once, after the next commit, unless it has expired.
  std::vector<std::weak_ptr<std::function<void()>>> after_commit;
  // Expires with the run, for those who may outlive it.
  std::shared_ptr<Impl*> token = std::make_shared<Impl*>(this);

 private:
  // Copies between the program's own memory and the pool.
  struct Copies {
    std::vector<kernels::CopyTile> on_host;
    std::vector<kernels::CopyTile> on_gpu;
  };

  // A table that has been checked, and what the program gave with it.
  struct Given {
    std::shared_ptr<const state::Table> table;
    std::vector<void*> data;
    resume::SharedHomes shared;
  };

  absl::StatusOr<Given> Check(StateTable table);
  absl::Status Place(Given given, const resume::Placement* previous);
  absl::Status TakeOver(StateTable table);
  absl::Status Start(resume::Opening::Found found);
  // Into the pool; or out of it, for the tensors that `filled` has a home for.
  Copies PlanCopies(const resume::Placement* filled) const;
  absl::Status RunCopies(const Copies& copies, Stream stream);
  // Makes room for a new table's host copies, and stores the table.
  absl::Status StoreTable(Stream stream);
  absl::Status ExplainNoRoom(const absl::Status& status);
  absl::Status CheckAwake() const;
  absl::Status PrepareCommit(std::string_view state, Stream stream);
  absl::Status Record(std::string_view state, uint64_t step, bool first,
                      Stream stream);
  // Collective. Marks the job as being deleted, with or without a daemon.
  absl::Status GiveUp();
  void Release();

  const pid_t process_ = getpid();
  resume::Ranks group_;
  resume::Job job_;
  std::unique_ptr<resume::Opening> opening_;
  Recovery recovery_;
  uint64_t step_ = 0;
  absl::Status unusable_;
  RunProgress ended_at_;
  Stream stream_;

  std::shared_ptr<const state::Table> table_;
  std::shared_ptr<const resume::Placement> placement_;
  // Null from a change of the table until the next commit.
  std::shared_ptr<const checkpoint::StoredTable> stored_;
  std::vector<void*> data_;
  std::optional<Copies> copies_;  // Empty once `data_` has changed.

  resume::LiveCommit last_;
  bool given_table_ = false;
  bool committed_ = false;  // By this process.
  // Whether BeforeUpdate was called since the last commit, and before it.
  bool guarding_ = false;
  bool guarded_ = false;
  // A new job's pools go with the run, until a peer may rely on them.
  bool provisional_ = false;

  std::unique_ptr<checkpoint::Slots> slots_;
  std::unique_ptr<resume::Confirmer> confirmer_;
};

}  // namespace gpumemd

#endif  // GPUMEMD_CLIENT_WORKER_RESUME_RUN_IMPL_H_
