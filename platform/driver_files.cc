#include "platform/driver_files.h"

#include <algorithm>
#include <cstdlib>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "platform/directory.h"
#include "platform/files.h"

namespace gpumemd {

int CountGpuFiles() {
  const std::filesystem::path prefix = DriverFilePrefix();
  const std::string stem = prefix.filename();
  return static_cast<int>(std::ranges::count_if(
      ListDirectory(prefix.parent_path()), [&](const std::string& name) {
        return name.starts_with(stem) && absl::ascii_isdigit(name[stem.size()]);
      }));
}

bool AllGpusAreHidden() {
  const char* choice = std::getenv("CUDA_VISIBLE_DEVICES");
  return choice != nullptr && (*choice == '\0' || *choice == '-');
}

}  // namespace gpumemd
