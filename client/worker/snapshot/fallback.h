#ifndef GPUMEMD_CLIENT_WORKER_SNAPSHOT_FALLBACK_H_
#define GPUMEMD_CLIENT_WORKER_SNAPSHOT_FALLBACK_H_

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "client/worker/resume/slices.h"
#include "client/worker/snapshot/reader.h"
#include "gpumemd/run.h"

namespace gpumemd::snapshot {

// The snapshot that a job without a whole step comes back from: the latest of
// RunOptions::fallbacks and the one that RestorePool left for it. Its calls are
// collective, and fail on all ranks or on none.
class Fallback {
 public:
  Fallback(Client& client, std::string_view job, const RunOptions& options,
           Run::Impl& run)
      : client_(client), job_(job), options_(options), run_(run) {}

  // DATA_LOSS if the job has gone on elsewhere since its pools' last commit,
  // which `step` follows: a snapshot of its own is later in steps and in time.
  absl::Status RequireCurrent(uint64_t step, absl::Time committed);
  // Whether the pools, which are of no use because of `loss`, may be discarded:
  // only for a snapshot that is sound throughout and fits the job.
  absl::Status Approve(const absl::Status& loss);
  // Fills a new job's pool, if there is a snapshot. A failure deletes the pool.
  absl::Status Load();

 private:
  absl::Status Find();
  absl::StatusOr<Reader> OpenImage();
  absl::Status OpenOwn();
  // Nothing where the slice is a mask that is not in force.
  std::optional<Piece> PieceFor(const Slice& slice) const;
  absl::Status CheckFits(std::span<const Piece> pieces) const;
  absl::Status CheckAllUsed(std::span<const Piece> pieces);
  absl::Status ReadState();
  absl::Status Fill();
  Progress Reporting(const char* action) const;
  absl::Status Agree(const absl::Status& own) const;

  Client& client_;
  const std::string job_;
  const RunOptions& options_;
  Run::Impl& run_;
  std::optional<Reader> reader_;
  std::string source_;  // Its name, or that of one that cannot be read.
  std::string state_;
  uint64_t step_ = 0;
  int ranks_ = 0;
};

// Deletes what RestorePool left for the job, if anything.
void DiscardImage(Client& client, std::string_view job);

}  // namespace gpumemd::snapshot

#endif  // GPUMEMD_CLIENT_WORKER_SNAPSHOT_FALLBACK_H_
