#ifndef GPUMEMD_CLIENT_WORKER_RESUME_RANKS_H_
#define GPUMEMD_CLIENT_WORKER_RESUME_RANKS_H_

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/worker/resume/layout.h"
#include "gpumemd/communicator.h"

namespace gpumemd {

// The commit that ranks in these states must all come back at: the last that
// any had decided, or 0 for a new job. DATA_LOSS if one cannot get there.
absl::StatusOr<uint64_t> CommitToRecover(std::span<const Control> ranks);

// What the hosts of a run's ranks tell each other. Without a group, there is
// one rank.
class Ranks {
 public:
  explicit Ranks(const Communicator* group);

  int rank() const { return group_ ? group_->rank() : 0; }
  int size() const { return group_ ? group_->size() : 1; }
  // Empty for one rank.
  std::optional<Communicator>& group() { return group_; }

  // These are collective. The first gives every rank the error of the lowest
  // that has one, so that none is left waiting for it.
  absl::Status Agree(const absl::Status& own) const;
  absl::StatusOr<std::vector<std::string>> GatherBytes(
      std::string_view own) const;
  absl::StatusOr<std::vector<Control>> Gather(const Control& own) const;
  absl::StatusOr<absl::Time> TimeOfFirst(absl::Time own) const;
  // A random number, the same on all ranks.
  absl::StatusOr<uint64_t> Draw() const;

 private:
  std::optional<Communicator> group_;
};

}  // namespace gpumemd

#endif  // GPUMEMD_CLIENT_WORKER_RESUME_RANKS_H_
