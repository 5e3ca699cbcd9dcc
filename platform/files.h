#ifndef GPUMEMD_PLATFORM_FILES_H_
#define GPUMEMD_PLATFORM_FILES_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace gpumemd {

absl::StatusOr<std::string> ReadFile(const std::string& path);

// The names in a directory; none if it cannot be read.
std::vector<std::string> ListDirectory(const std::string& path);

// Where a symbolic link points; empty if it is none.
std::string ReadLink(const std::string& path);

// The folder that holds the running program.
std::string ProgramDirectory();

// An environment variable; empty if it is not set.
std::string Environment(const char* name);

}  // namespace gpumemd

#endif  // GPUMEMD_PLATFORM_FILES_H_
