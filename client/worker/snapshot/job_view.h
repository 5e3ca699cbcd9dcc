#ifndef GPUMEMD_CLIENT_WORKER_SNAPSHOT_JOB_VIEW_H_
#define GPUMEMD_CLIENT_WORKER_SNAPSHOT_JOB_VIEW_H_

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "client/worker/backend/backend.h"
#include "client/worker/resume/layout.h"
#include "client/worker/resume/manifest.h"
#include "gpumemd/snapshot.h"

namespace gpumemd::snapshot {

// A reader's lease, on whichever device the pool lies.
absl::StatusOr<Pool> OpenToRead(Client& client, std::string_view name,
                                const std::string& owner = "");

// A job from outside, through a reader's lease on each rank's pool.
class JobView {
 public:
  struct Rank {
    Pool pool;
    std::unique_ptr<Backend> backend;
    Manifest manifest;
    RunLayout layout;
  };

  // `first` is the pool that has the job's name.
  static absl::StatusOr<JobView> Open(Client& client, Pool first,
                                      const ReadOptions& options);

  std::span<Rank> ranks() { return ranks_; }
  // Ends the leases, so that the job can sleep or move.
  void Close() { ranks_.clear(); }
  bool repaired() const { return repaired_; }

  // Calls `copy` with the sequence number of a commit that every rank has
  // carried out, until none has decided the next by the time that it returns.
  // So its result is right whether or not the trainer heeds the request to
  // wait. Returns the step.
  absl::StatusOr<uint64_t> AtWholeStep(
      absl::FunctionRef<absl::Status(uint64_t)> copy);

 private:
  JobView(Client& client, ReadOptions options)
      : client_(client), options_(std::move(options)) {}

  absl::Status Add(Pool pool);
  absl::StatusOr<std::vector<Control>> ReadControls();
  // FAILED_PRECONDITION while a rank lives.
  absl::Status Repair();

  Client client_;
  ReadOptions options_;
  std::vector<Rank> ranks_;
  uint64_t job_ = 0;
  bool repaired_ = false;
};

}  // namespace gpumemd::snapshot

#endif  // GPUMEMD_CLIENT_WORKER_SNAPSHOT_JOB_VIEW_H_
