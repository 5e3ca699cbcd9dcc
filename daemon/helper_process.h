#ifndef GPUMEMD_DAEMON_HELPER_PROCESS_H_
#define GPUMEMD_DAEMON_HELPER_PROCESS_H_

#include <string>

#include "platform/process.h"

namespace gpumemd {

// Where a child of the daemon finds its socket.
inline constexpr int kHelperSocket = 3;

// How to start this very program with `--role ROLE`, even if its file has been
// replaced since.
inline SpawnOptions HelperOptions(const std::string& role, int socket) {
  return {.program = "/proc/self/exe",
          .arguments = {"gpumemd", "--role", role},
          .descriptors = {{kHelperSocket, socket}}};
}

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_HELPER_PROCESS_H_
