#ifndef GPUMEMD_DAEMON_PREDECESSOR_H_
#define GPUMEMD_DAEMON_PREDECESSOR_H_

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "daemon/devices/backend.h"

// What a daemon learns of the one before it, before it claims the directory.
namespace gpumemd {

// The config file of the last daemon, as noted with its keeper; empty if it had
// none, and unset if there is no such note.
std::optional<std::string> ConfigOfPredecessor(const std::string& directory);

// If a daemon runs whose lock file was removed, gives it a few seconds to make
// that again, so that it is found there.
void AwaitDisplacedDaemon(const std::string& directory);

// That this process could read the ledger, and hold all that the keeper does
// under its `descriptor_limit`. The old daemon serves on meanwhile.
absl::Status CheckCanInherit(const std::string& directory,
                             uint64_t descriptor_limit);

// Fails if a daemon serves GPUs there, and this one still awaits them.
absl::Status CheckNoGpuIsLost(const std::string& directory,
                              const MissingGpus& missing);

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_PREDECESSOR_H_
