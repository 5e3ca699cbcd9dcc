#ifndef GPUMEMD_CLIENT_WORKER_RESUME_RANKS_H_
#define GPUMEMD_CLIENT_WORKER_RESUME_RANKS_H_

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/worker/backend/backend.h"
#include "client/worker/resume/layout.h"
#include "gpumemd/communicator.h"

namespace gpumemd {

// The commit that ranks in these states must all come back at: the last that
// any had decided, or 0 if none had. DATA_LOSS if one cannot get there.
absl::StatusOr<uint64_t> CommitToRecover(std::span<const Control> ranks);

// What the ranks of a run agree on. Without a group, there is one rank.
class Ranks {
 public:
  explicit Ranks(Communicator* group) : group_(group) {}

  int size() const { return group_ != nullptr ? group_->size() : 1; }

  // CommitToRecover over all ranks.
  absl::StatusOr<uint64_t> AgreeOnRecovery(Backend& backend, const Control& own,
                                           Stream stream);
  // Returns once every rank's stream has passed its own call.
  absl::Status AwaitPrepared(Backend& backend, uint64_t sequence,
                             Stream stream);

 private:
  absl::StatusOr<std::vector<Control>> Gather(Backend& backend,
                                              const Control& own,
                                              Stream stream);

  Communicator* group_;
  Scratch scratch_;
};

}  // namespace gpumemd

#endif  // GPUMEMD_CLIENT_WORKER_RESUME_RANKS_H_
