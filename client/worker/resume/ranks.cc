#include "client/worker/resume/ranks.h"

#include <algorithm>
#include <string>

#include "absl/strings/str_cat.h"
#include "platform/status_macros.h"

namespace gpumemd {
namespace {

std::string Position(uint64_t sequence) {
  return sequence == 0 ? "no state" : absl::StrCat("step ", sequence - 1);
}

}  // namespace

absl::StatusOr<uint64_t> CommitToRecover(std::span<const Control> ranks) {
  uint64_t target = 0;
  for (const Control& rank : ranks) {
    if (rank.decided - rank.committed > 1) {
      return absl::DataLossError("its control words have been overwritten");
    }
    target = std::max(target, rank.decided);
  }
  for (size_t i = 0; i < ranks.size(); ++i) {
    const Control& rank = ranks[i];
    const bool can_follow =
        rank.prepared == target && rank.committed + 1 == target;
    if (rank.decided == target || can_follow) continue;
    return absl::DataLossError(
        absl::StrCat("rank ", i, " has ", Position(rank.committed),
                     " where another has ", Position(target)));
  }
  return target;
}

absl::StatusOr<uint64_t> Ranks::AgreeOnRecovery(Backend& backend,
                                                const Control& own,
                                                Stream stream) {
  ASSIGN_OR_RETURN(const auto all, Gather(backend, own, stream));
  return CommitToRecover(all);
}

absl::Status Ranks::AwaitPrepared(Backend& backend, uint64_t sequence,
                                  Stream stream) {
  ASSIGN_OR_RETURN(const auto all,
                   Gather(backend, {.prepared = sequence}, stream));
  for (size_t i = 0; i < all.size(); ++i) {
    if (all[i].prepared == sequence) continue;
    return absl::FailedPreconditionError(
        absl::StrCat("rank ", i, " is not committing ", Position(sequence),
                     "; all ranks must make the same calls in the same order"));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Control>> Ranks::Gather(Backend& backend,
                                                   const Control& own,
                                                   Stream stream) {
  if (size() == 1) return std::vector<Control>{own};
  // A sum in which each rank has a place of its own.
  std::vector<Control> all(size());
  all[group_->rank()] = own;
  const std::string_view bytes = AsBytes<Control>(all);
  if (scratch_ == nullptr) {
    ASSIGN_OR_RETURN(scratch_, backend.Allocate(bytes.size()));
  }
  RETURN_IF_ERROR(backend.Upload(scratch_.get(), {bytes}, stream));
  RETURN_IF_ERROR(group_->AllReduce(
      scratch_.get(), bytes.size() / sizeof(int64_t), DType::kInt64, stream));
  RETURN_IF_ERROR(group_->Synchronize(stream));
  RETURN_IF_ERROR(
      backend.Read(all.data(), scratch_.get(), bytes.size(), stream));
  return all;
}

}  // namespace gpumemd
