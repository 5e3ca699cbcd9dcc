// Judges what NCCL did with registered memory. It gives right results also when
// it makes no use of a registration, so only its log tells.

#ifndef GPUMEMD_CLIENT_BENCH_SELFTEST_PATH_VERDICT_H_
#define GPUMEMD_CLIENT_BENCH_SELFTEST_PATH_VERDICT_H_

#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "gpumemd/registration.h"

namespace gpumemd::selftest {

struct PathVerdict {
  enum Result { kPassed, kSkipped, kFailed };  // The worst comes last.

  Result result = kPassed;
  std::string reason;  // Empty if it passed.
};

// Whether NCCL logged that it tried to register the buffer, and could not.
inline bool WasRefused(const BufferReport& report) {
  return absl::StrContains(report.reason, "NCCL could not register it");
}

// `ranks` has each rank's reports of one buffer, oldest first. `observable`
// says that the ranks can use registrations and NCCL can show it; without that,
// nothing fails.
inline PathVerdict JudgePaths(
    const std::vector<std::vector<BufferReport>>& ranks, bool symmetric,
    bool observable) {
  PathVerdict verdict;
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    const auto object = [&](bool is_fault, const BufferReport& report) {
      const PathVerdict::Result result =
          is_fault && observable ? PathVerdict::kFailed : PathVerdict::kSkipped;
      if (result <= verdict.result) return;
      verdict = {result, absl::StrCat("rank ", rank, ": ", report.reason)};
    };
    // A later call's reason replaces an earlier one's.
    for (const BufferReport& report : ranks[rank]) {
      if (WasRefused(report)) object(true, report);
    }
    const BufferReport& last = ranks[rank].back();
    if (last.kind == BufferReport::Kind::kUnregistered) object(true, last);
    // NCCL logs symmetric kernels on rank 0 only.
    if (symmetric && rank != 0) continue;
    if (last.path <
        (symmetric ? BufferPath::kSymmetric : BufferPath::kNetwork)) {
      object(last.path < BufferPath::kStaged, last);
    }
  }
  return verdict;
}

}  // namespace gpumemd::selftest

#endif  // GPUMEMD_CLIENT_BENCH_SELFTEST_PATH_VERDICT_H_
