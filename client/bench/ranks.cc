#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <set>

#include "absl/strings/str_cat.h"
#include "client/bench/bench.h"

namespace gpumemd::bench {
namespace {

// As execv wants them.
std::vector<char*> Pointers(std::vector<std::string>& words) {
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  return pointers;
}

}  // namespace

absl::StatusOr<int> StartRanks(int ranks, int argc, char** argv) {
  std::error_code error;
  std::string directory =
      std::filesystem::temp_directory_path(error) / "gpumemd-bench-XXXXXX";
  if (error || mkdtemp(directory.data()) == nullptr) {
    return absl::FailedPreconditionError(
        "cannot make a temporary directory; check TMPDIR");
  }
  std::set<pid_t> running;
  int code = 0;
  for (int rank = 0; rank < ranks && code == 0; ++rank) {
    std::vector<std::string> words(argv, argv + argc);
    words.insert(words.end(), {"--as-rank", absl::StrCat(rank),
                               absl::StrCat(ranks), directory});
    const std::vector<char*> arguments = Pointers(words);
    const pid_t child = fork();
    if (child == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      execv("/proc/self/exe", arguments.data());
      _exit(EXIT_FAILURE);
    }
    if (child > 0) running.insert(child);
    if (child < 0) code = EXIT_FAILURE;
  }
  while (!running.empty()) {
    if (code != 0) {
      for (const pid_t child : running) kill(child, SIGKILL);
    }
    int status = 0;
    const pid_t ended = wait(&status);
    if (ended < 0 && errno != EINTR) break;
    if (running.erase(ended) > 0 && code == 0) {
      code = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    }
  }
  std::filesystem::remove_all(directory, error);
  return code;
}

}  // namespace gpumemd::bench
