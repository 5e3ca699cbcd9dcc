#ifndef GPUMEMD_DAEMON_STORE_KEEPER_H_
#define GPUMEMD_DAEMON_STORE_KEEPER_H_

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "platform/unique_fd.h"

namespace gpumemd {

inline constexpr uint32_t kKeeperProtocolVersion = 1;

// The keeper's life: it holds descriptors for one daemon after another. If
// `transient`, it returns when no daemon is connected and either it holds
// nothing or its socket at `path` is gone, so that none could come.
absl::Status RunKeeper(UniqueFd listener, const std::string& path,
                       bool transient);

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_STORE_KEEPER_H_
