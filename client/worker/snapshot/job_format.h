// How a job's state is named and described in a snapshot.

#ifndef GPUMEMD_CLIENT_WORKER_SNAPSHOT_JOB_FORMAT_H_
#define GPUMEMD_CLIENT_WORKER_SNAPSHOT_JOB_FORMAT_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/time/time.h"
#include "client/worker/resume/manifest.h"
#include "client/worker/resume/record.h"
#include "client/worker/resume/slices.h"
#include "client/worker/snapshot/piece.h"

namespace gpumemd::snapshot {

inline constexpr char kJobKey[] = "gpumemd.job";
inline constexpr char kTimeKey[] = "gpumemd.time";
inline constexpr char kStepKey[] = "gpumemd.step";
inline constexpr char kRanksKey[] = "gpumemd.ranks";
inline constexpr char kRulesKey[] = "gpumemd.rules";

// The one tensor of the pool that RestorePool makes for a job.
inline constexpr char kImageTensor[] = "snapshot";
inline std::string ImagePool(std::string_view job) {
  return std::string(job) + ".restored";
}

// The optimizers' rules, as numbers.
std::string RulesOf(const RunSpec& spec);
// Which commit a snapshot holds.
struct Origin {
  std::string job;
  uint64_t step = 0;
  absl::Time time;  // By rank 0's clock.
};
Metadata JobMetadata(const Manifest& manifest, const Origin& origin,
                     std::string id);

// As the file has it, if `rank` writes it.
Piece PieceOf(const RunSpec& spec, const Slice& slice, int rank);
// A rank's state as of `record`. With none, as if every mask were in force.
std::vector<Piece> PiecesOf(const Manifest& manifest, const RunLayout& layout,
                            const Record* record);
// Of host memory: what the rank gave to its commit.
Piece StatePiece(int rank, std::string& state);
// As the file has it where the ranks differ in its tensor.
Piece AsOwn(Piece piece, int rank);
bool IsOfOneRank(std::string_view name);
// Whether it is a rank's buffer or `state`, which a job can do without.
bool IsDispensable(std::string_view name);

}  // namespace gpumemd::snapshot

#endif  // GPUMEMD_CLIENT_WORKER_SNAPSHOT_JOB_FORMAT_H_
