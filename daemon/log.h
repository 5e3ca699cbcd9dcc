#ifndef GPUMEMD_DAEMON_LOG_H_
#define GPUMEMD_DAEMON_LOG_H_

#include <string_view>

namespace gpumemd {

enum class LogLevel { kDebug, kInfo, kWarning, kError };

// Drops lines below `level`. Thread-safe.
void SetLogLevel(LogLevel level);

// Writes one logfmt line to standard error, whatever the texts hold.
// `resource` may be empty. Thread-safe.
void Log(LogLevel level, std::string_view event, std::string_view resource,
         std::string_view message);

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_LOG_H_
