// The command line of `gpumemctl selftest`. gpumemd-bench runs the checks.

#ifndef GPUMEMD_DAEMON_CTL_SELFTEST_H_
#define GPUMEMD_DAEMON_CTL_SELFTEST_H_

#include <CLI/CLI.hpp>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace gpumemd {

// As typed.
struct SelfTestOptions {
  std::vector<std::string> only;
  std::string size = "64MiB";
  std::string timeout = "60s";
  int ranks = 0;
  bool host = false;
};

void DeclareSelfTest(CLI::App& command, SelfTestOptions& options);

// The arguments for gpumemd-bench.
absl::StatusOr<std::vector<std::string>> SelfTestArguments(
    const SelfTestOptions& options);

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_CTL_SELFTEST_H_
