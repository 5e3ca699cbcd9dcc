#ifndef GPUMEMD_DAEMON_CONFIG_FILE_H_
#define GPUMEMD_DAEMON_CONFIG_FILE_H_

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "daemon/config.h"

// The configuration as TOML; docs/configuration.md lists the keys.
namespace gpumemd {

// Looks up users and groups. `path` names the text in errors, which begin
// "PATH:LINE: ", and relative paths in the text start from its directory.
absl::StatusOr<Config> ParseConfig(std::string_view text,
                                   const std::string& path);

absl::StatusOr<Config> LoadConfig(const std::string& path);

// Every setting, with defaults and inheritance spelled out, as TOML.
std::string FormatConfig(const Config& config);

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_CONFIG_FILE_H_
