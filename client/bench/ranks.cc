#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <set>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "client/bench/bench.h"
#include "client/bench/processes.h"
#include "platform/status_macros.h"

namespace gpumemd::bench {

absl::StatusOr<int> StartRanks(int ranks, int argc, char** argv) {
  CatchInterrupts();
  std::error_code error;
  std::string directory =
      std::filesystem::temp_directory_path(error) / "gpumemd-bench-XXXXXX";
  if (error || mkdtemp(directory.data()) == nullptr) {
    return absl::FailedPreconditionError(
        "cannot make a temporary directory; check TMPDIR");
  }
  const absl::Cleanup remove_directory = [&] {
    std::filesystem::remove_all(directory, error);
  };
  Processes processes;
  std::set<int> running;
  for (int rank = 0; rank < ranks; ++rank) {
    std::vector<std::string> words(argv + 1, argv + argc);
    words.insert(words.end(), {"--as-rank", absl::StrCat(rank),
                               absl::StrCat(ranks), directory});
    RETURN_IF_ERROR(processes.Add(std::move(words), STDOUT_FILENO));
    running.insert(rank);
  }
  while (!running.empty()) {
    const auto ended = processes.AwaitAny(running, absl::InfiniteFuture());
    if (!ended.ok()) return 128 + Interruption();
    ASSIGN_OR_RETURN(const int code, processes.ExitCode(*ended));
    if (code != 0) return code;
    running.erase(*ended);
  }
  return 0;
}

}  // namespace gpumemd::bench
