#ifndef GPUMEMD_DAEMON_PREDECESSOR_H_
#define GPUMEMD_DAEMON_PREDECESSOR_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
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

// Fails if a daemon there serves a GPU that `backends` lack, and either a pool
// lies on it or this daemon still awaits its GPUs. Fails too if that daemon
// does not answer.
absl::Status CheckNoGpuIsLost(
    const std::string& directory,
    std::span<const std::unique_ptr<Backend>> backends,
    const MissingGpus& missing);

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_PREDECESSOR_H_
