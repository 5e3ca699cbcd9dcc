#ifndef GPUMEMD_CLIENT_WORKER_SNAPSHOT_FALLBACK_H_
#define GPUMEMD_CLIENT_WORKER_SNAPSHOT_FALLBACK_H_

#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "client/worker/snapshot/reader.h"
#include "gpumemd/run.h"

namespace gpumemd::snapshot {

// The snapshot that a job without a whole step comes back from: the one that
// RestorePool left for it, or else RunOptions::fallback. Its calls are
// collective, and fail on all ranks or on none.
class Fallback {
 public:
  Fallback(Client& client, std::string_view job, const RunOptions& options,
           Run::Impl& run)
      : client_(client), job_(job), options_(options), run_(run) {}

  // Whether the pools, which are of no use because of `loss`, may be discarded:
  // only for a snapshot that is sound throughout and fits the job.
  absl::Status Approve(const absl::Status& loss);
  // Fills a new job's pool, if there is a snapshot. A failure deletes the pool.
  absl::Status Load();

 private:
  absl::Status Find();
  absl::Status OpenOwn();
  absl::Status CheckFits() const;
  absl::Status Fill();
  Progress Reporting(const char* action) const;
  absl::Status Agree(const absl::Status& own) const;

  Client& client_;
  const std::string job_;
  const RunOptions& options_;
  Run::Impl& run_;
  std::optional<Reader> reader_;
  std::string source_;
  uint64_t step_ = 0;
  int ranks_ = 0;
};

// Deletes what RestorePool left for the job, if anything.
void DiscardImage(Client& client, std::string_view job);

}  // namespace gpumemd::snapshot

#endif  // GPUMEMD_CLIENT_WORKER_SNAPSHOT_FALLBACK_H_
