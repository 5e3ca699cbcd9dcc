#ifndef GPUMEMD_DAEMON_STANDALONE_KEEPER_H_
#define GPUMEMD_DAEMON_STANDALONE_KEEPER_H_

#include <string>

#include "absl/status/status.h"

namespace gpumemd {

// The life of a keeper that something else supervises, as in a container of its
// own. If a keeper runs already, this one copies its descriptors and replaces
// it if `take_over`; otherwise that is ALREADY_EXISTS. Once replaced in turn,
// it returns, or with `linger` waits. SIGTERM and SIGINT end the process.
absl::Status RunStandaloneKeeper(const std::string& directory, bool take_over,
                                 bool linger);

// OK if the directory's keeper answers, is standalone, and can be seen from
// this pid namespace.
absl::Status CheckStandaloneKeeper(const std::string& directory);

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_STANDALONE_KEEPER_H_
