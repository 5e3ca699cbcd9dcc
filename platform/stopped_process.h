#ifndef GPUMEMD_PLATFORM_STOPPED_PROCESS_H_
#define GPUMEMD_PLATFORM_STOPPED_PROCESS_H_

#include <sys/types.h>

#include <string>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "platform/files.h"

namespace gpumemd {

inline std::string ProcessStatus(pid_t pid) {
  return ReadFile("/proc/" + std::to_string(pid) + "/status").value_or("");
}

inline bool CanInspect(pid_t pid) { return !ProcessStatus(pid).empty(); }

// Whether a signal such as SIGSTOP has stopped the process.
inline bool IsStopped(pid_t pid) {
  return absl::StrContains(ProcessStatus(pid), "\nState:\tT");
}

inline std::string StoppedDaemon(pid_t pid) {
  return absl::StrFormat(
      "the daemon, process %d, is stopped; continue it with `kill -CONT %d`",
      pid, pid);
}

}  // namespace gpumemd

#endif  // GPUMEMD_PLATFORM_STOPPED_PROCESS_H_
