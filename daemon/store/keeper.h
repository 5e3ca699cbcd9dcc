#ifndef GPUMEMD_DAEMON_STORE_KEEPER_H_
#define GPUMEMD_DAEMON_STORE_KEEPER_H_

#include <cstdint>
#include <map>
#include <string>

#include "absl/status/status.h"
#include "platform/unique_fd.h"

namespace gpumemd {

inline constexpr uint32_t kKeeperProtocolVersion = 1;

// The keeper's life: it holds descriptors, at first `held`, for one daemon
// after another. It returns only while nobody is connected: when another
// keeper's socket has replaced its own in `directory`, and unless `standalone`
// also when it holds nothing or its socket is gone.
absl::Status RunKeeper(UniqueFd listener, const std::string& directory,
                       bool standalone, std::map<uint64_t, UniqueFd> held);

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_STORE_KEEPER_H_
