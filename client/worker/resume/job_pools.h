#ifndef GPUMEMD_CLIENT_WORKER_RESUME_JOB_POOLS_H_
#define GPUMEMD_CLIENT_WORKER_RESUME_JOB_POOLS_H_

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/worker/backend/backend.h"
#include "client/worker/resume/pool_guard.h"
#include "gpumemd/client.h"
#include "gpumemd/run.h"

namespace gpumemd::resume {

// The names of a live pool's tensors that are not the table's start with this.
inline constexpr std::string_view kOwnFolder = "run/";
// Holds the format's number, where format 1 had it too.
inline constexpr char kControlTensor[] = "run/control";
// An empty tensor, made once the job has a step. It tells a job whose other
// pools are lost from a new one.
inline constexpr char kBegunTensor[] = "run/begun";

// Rank 0's live pool has the job's name, so that a job is found whatever its
// size. `part` is empty for a live pool.
std::string PoolName(std::string_view job, int rank,
                     std::string_view part = {});

// A reader's lease, on whichever device the pool lies.
absl::StatusOr<Pool> OpenToRead(Client& client, std::string_view name,
                                const std::string& owner = "");

// A job trusts its own pools, and runs the pickles in them. So a file must not
// bring the plain pool `pool` a tensor by which it would be taken for a job's.
absl::Status RefuseJobTensors(std::span<const TensorSpec> specs,
                              std::string_view pool);

// Whether RestorePool has left a job's snapshot in it. An unrelated job or a
// plain pool may have such a name too.
bool IsImagePool(Pool& pool);

// One rank's pools, leased for writing, before anything in them is trusted.
class JobPools {
 public:
  // Waits as a standby does. The live pool comes first, since its lease passes
  // only once the last writer's GPU work, and so its copying, has ended.
  static absl::StatusOr<std::unique_ptr<JobPools>> Open(
      Client client, std::string_view job, int rank, int ranks, Device device,
      const RunOptions& options);

  // Deletes those that are empty, so that a failed start leaves none behind.
  ~JobPools();

  // Whether a writer had them when this process came.
  bool stood_by() const { return stood_by_; }
  Pool& live() { return *live_; }
  Pool& copies() { return *copies_; }
  // Made when it is first asked for.
  absl::StatusOr<Pool> cpu();

  absl::Status MarkFormat(Backend& backend, Stream stream);
  absl::Status MarkBegun();

  // Call it once the pools are the job's for good. It gives them the run's
  // time-to-live, and from then on they outlast an outage of the daemon.
  absl::Status StartGuard();
  // Null until then.
  PoolGuard* guard() { return guard_.get(); }

  // These replace pools with empty ones. The old memory is freed first, if
  // nothing else holds it.
  absl::Status ResetLive();
  absl::Status ResetCopies();
  // The copies pool goes last, since it says that the job is being deleted.
  absl::Status Delete();

 private:
  JobPools(Client client, std::string_view job, int rank, int ranks,
           Device device)
      : client_(std::move(client)),
        job_(job),
        rank_(rank),
        ranks_(ranks),
        device_(device) {}

  PoolOptions OptionsFor(std::string_view part) const;
  // Whether a pool of this rank's name for `part` is another's, by its labels.
  bool IsForeign(const std::map<std::string, std::string>& labels,
                 std::string_view part) const;
  absl::Status RefuseForeignPools();
  absl::Status CheckLiveContents(bool fresh);
  absl::Status TakeCustodyOf(Pool& pool, std::string_view part);
  absl::StatusOr<Pool> OpenPart(std::string_view part);
  absl::Status Claim();
  absl::Status Reset(std::optional<Pool>& pool, std::string_view part);
  // Opens the CPU pool if the job has one.
  absl::Status FindCpuPool();
  absl::Status DeleteCpuPool();

  Client client_;
  const std::string job_;
  const int rank_;
  const int ranks_;
  const Device device_;
  PoolOptions options_;
  bool stood_by_ = false;
  // The daemon's leases tell only processes apart; this, the runs in one.
  std::shared_ptr<void> claim_;
  std::optional<Pool> live_;
  std::optional<Pool> copies_;
  std::optional<Pool> cpu_;
  std::unique_ptr<PoolGuard> guard_;
};

}  // namespace gpumemd::resume

#endif  // GPUMEMD_CLIENT_WORKER_RESUME_JOB_POOLS_H_
