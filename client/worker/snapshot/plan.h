// Which rank writes which bytes of a snapshot.

#ifndef GPUMEMD_CLIENT_WORKER_SNAPSHOT_PLAN_H_
#define GPUMEMD_CLIENT_WORKER_SNAPSHOT_PLAN_H_

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "client/worker/snapshot/piece.h"

namespace gpumemd::snapshot {

// All but their data, for the other ranks.
std::string EncodePieces(std::span<const Piece> pieces);
absl::StatusOr<std::vector<Piece>> DecodePieces(std::string_view encoded);

// Makes a tensor each rank's own unless all who hold some of it agree on it, by
// their digests. Then drops the absent pieces.
void SeparateDiffering(std::span<std::vector<Piece>> ranks);

// Which of several ranks is given bytes that they all hold.
enum class Prefer { kLeastBusy, kLowestRank };

// Leaves each rank the pieces that it is to write, so that every byte is
// written once. Returns the file's tensors.
absl::StatusOr<Catalog> ShareOut(std::span<std::vector<Piece>> ranks,
                                 Prefer prefer = Prefer::kLeastBusy);

}  // namespace gpumemd::snapshot

#endif  // GPUMEMD_CLIENT_WORKER_SNAPSHOT_PLAN_H_
