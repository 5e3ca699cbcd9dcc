#ifndef GPUMEMD_CLIENT_WORKER_RESUME_JOB_POOL_H_
#define GPUMEMD_CLIENT_WORKER_RESUME_JOB_POOL_H_

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/worker/backend/backend.h"
#include "client/worker/resume/layout.h"
#include "gpumemd/client.h"
#include "gpumemd/run.h"

namespace gpumemd {

// Held by the one Run of this process that may write a pool. The daemon's
// lease tells only processes apart.
using WriterClaim = std::shared_ptr<const void>;
absl::StatusOr<WriterClaim> ClaimWriter(const void* control);

// A job's pool, leased for writing, before anything of it is trusted.
class JobPool {
 public:
  // Waits as a standby does, and empties the pool if options.fresh is set.
  static absl::StatusOr<JobPool> Open(Client& client, std::string_view name,
                                      Device device, const RunOptions& options);

  Pool& pool() { return *pool_; }

  // All zero for a new job.
  absl::StatusOr<Control> ReadControl(Backend& backend, Stream stream);
  absl::StatusOr<std::string> ReadManifest(Backend& backend, Stream stream);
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
