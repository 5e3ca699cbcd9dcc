#ifndef GPUMEMD_DAEMON_DIRECTORY_LOCK_H_
#define GPUMEMD_DAEMON_DIRECTORY_LOCK_H_

#include <string>

#include "absl/status/statusor.h"
#include "platform/unique_fd.h"

namespace gpumemd {

// Creates the directory if need be, and checks that it is this user's.
absl::Status PrepareDirectory(const std::string& directory);

// Makes this process the directory's only daemon, until the descriptor closes.
// If another runs there, it is asked to leave if `take_over`; otherwise that
// is ALREADY_EXISTS.
absl::StatusOr<UniqueFd> LockDirectory(const std::string& directory,
                                       bool take_over);

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_DIRECTORY_LOCK_H_
