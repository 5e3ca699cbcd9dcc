#ifndef GPUMEMD_CLIENT_WORKER_COLLECTIVES_SAME_ON_ALL_H_
#define GPUMEMD_CLIENT_WORKER_COLLECTIVES_SAME_ON_ALL_H_

#include <algorithm>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "gpumemd/communicator.h"
#include "platform/status_macros.h"

namespace gpumemd {

// Collective. Fails on every rank unless all give the same `description`.
// `what` completes "ranks 0 and 1 differ in ...".
inline absl::Status RequireSameOnAll(const Communicator& ranks,
                                     const std::string& description,
                                     const char* what) {
  ASSIGN_OR_RETURN(const auto all, ranks.AllGatherBytes(description));
  const auto other = std::ranges::find_if(
      all, [&](const std::string& theirs) { return theirs != description; });
  if (other == all.end()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("ranks ", ranks.rank(),
                                                 " and ", other - all.begin(),
                                                 " differ in ", what));
}

}  // namespace gpumemd

#endif  // GPUMEMD_CLIENT_WORKER_COLLECTIVES_SAME_ON_ALL_H_
