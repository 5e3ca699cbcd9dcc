#ifndef GPUMEMD_CLIENT_WORKER_RESUME_JOB_POOL_H_
#define GPUMEMD_CLIENT_WORKER_RESUME_JOB_POOL_H_

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/worker/backend/backend.h"
#include "client/worker/resume/layout.h"
#include "client/worker/resume/manifest.h"
#include "gpumemd/client.h"
#include "gpumemd/run.h"

namespace gpumemd {

// Held by the one Run of this process that may write a pool. The daemon's
// lease tells only processes apart.
using WriterClaim = std::shared_ptr<const void>;
absl::StatusOr<WriterClaim> ClaimWriter(const void* control);

// Rank 0's has the job's name, so that a job is found whatever its size.
std::string RankPoolName(std::string_view job, int rank);
std::map<std::string, std::string> JobLabels(std::string_view job, int rank,
                                             int ranks);

// All zero for a new job. These two need only a reader's lease.
absl::StatusOr<Control> ReadControl(Pool& pool, Backend& backend,
                                    Stream stream);
absl::StatusOr<Manifest> ReadManifest(Pool& pool, Backend& backend,
                                      Stream stream);

// A job's pool, leased for writing, before anything of it is trusted.
class JobPool {
 public:
  // Waits as a standby does.
  static absl::StatusOr<JobPool> Open(Client& client, std::string_view name,
                                      int rank, int ranks, Device device,
                                      const RunOptions& options);

  Pool& pool() { return *pool_; }

  // Replaces the pool with an empty one, unless it is empty.
  absl::Status Reset();
  // So that a failed first start leaves no pool behind.
  void DeleteIfEmpty();

 private:
  JobPool(Client& client, Pool pool, PoolOptions options);

  absl::StatusOr<bool> IsEmpty();

  Client* client_;
  std::optional<Pool> pool_;
  PoolOptions options_;
};

}  // namespace gpumemd

#endif  // GPUMEMD_CLIENT_WORKER_RESUME_JOB_POOL_H_
