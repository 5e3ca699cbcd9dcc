#ifndef GPUMEMD_DAEMON_CTL_LIFECYCLE_H_
#define GPUMEMD_DAEMON_CTL_LIFECYCLE_H_

#include <string>

#include "absl/status/status.h"

namespace gpumemd {

struct UpOptions {
  std::string directory;
  // Replaces a daemon that runs; otherwise that one is left as it is.
  bool take_over = false;
  // The path of its TOML file; if empty, that of the daemon which it succeeds.
  std::string config;
  bool json = false;
};

// Starts a daemon in the background, and returns once it serves.
absl::Status Up(const UpOptions& options);

// Returns once the daemon, its keeper and their memory are gone.
absl::Status Down(const std::string& directory, bool force, bool json);

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_CTL_LIFECYCLE_H_
