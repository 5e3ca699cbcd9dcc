#include "client/worker/registration/agreement.h"

#include <algorithm>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "platform/errors.h"
#include "platform/status_macros.h"

namespace gpumemd {
namespace {

constexpr char kFormat[] = "gpumemd registration 1";

std::string Encode(const Proposal& proposal) {
  const std::vector<std::string> fields = {
      kFormat, std::to_string(proposal.status.raw_code()),
      MessageOf(proposal.status), proposal.plan, proposal.obstacle};
  return absl::StrJoin(fields, std::string(1, '\0'));
}

Proposal Decode(const std::string& bytes) {
  const std::vector<std::string> fields =
      absl::StrSplit(bytes, absl::ByChar('\0'));
  int code = 0;
  if (fields.size() != 5 || fields[0] != kFormat ||
      !absl::SimpleAtoi(fields[1], &code)) {
    return {absl::FailedPreconditionError(
        "it is in another call; make the same calls on every rank")};
  }
  return {absl::Status(static_cast<absl::StatusCode>(code), fields[2]),
          fields[3], fields[4]};
}

}  // namespace

absl::StatusOr<std::string> Agree(Collectives& group, const Proposal& own) {
  const absl::StatusOr<std::vector<std::string>> gathered =
      group.AllGatherBytes(Encode(own));
  RETURN_IF_ERROR(WithContext(
      gathered.status(), "not every rank came to register the same memory"));
  std::vector<Proposal> all;
  for (const std::string& bytes : *gathered) {
    const std::string rank = "rank " + std::to_string(all.size());
    RETURN_IF_ERROR(WithContext(all.emplace_back(Decode(bytes)).status, rank));
  }
  std::string obstacle;
  for (size_t rank = 0; rank < all.size(); ++rank) {
    if (all[rank].plan != all[0].plan) {
      return absl::FailedPreconditionError(absl::StrFormat(
          "the ranks disagree: rank 0 %s, but rank %d %s; allocate, free and "
          "register alike on every rank",
          all[0].plan, rank, all[rank].plan));
    }
    if (obstacle.empty() && !all[rank].obstacle.empty()) {
      obstacle = absl::StrFormat("on rank %d, %s", rank, all[rank].obstacle);
    }
  }
  return obstacle;
}

bool ShareFailure(Collectives& group, const absl::Status& failure) {
  const absl::StatusOr<std::vector<std::string>> gathered =
      group.AllGatherBytes(Encode({failure}));
  return gathered.ok() &&
         std::ranges::all_of(*gathered, [](const std::string& bytes) {
           return Decode(bytes).plan.empty();
         });
}

}  // namespace gpumemd
