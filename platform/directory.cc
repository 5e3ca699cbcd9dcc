#include "platform/directory.h"

#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>

#include "platform/files.h"

namespace gpumemd {
namespace {

constexpr char kNodeDirectory[] = "/run/gpumemd";

std::string ChosenDirectory(const std::string& given) {
  const std::string chosen = given.empty() ? Environment("GPUMEMD_DIR") : given;
  // A process may change its working directory and reconnect later.
  std::error_code ignored;
  return chosen.empty() ? ""
                        : std::filesystem::absolute(chosen, ignored).string();
}

std::string OwnDirectory() {
  if (geteuid() == 0) return kNodeDirectory;
  const std::string runtime = Environment("XDG_RUNTIME_DIR");
  return runtime.empty() ? "/tmp/gpumemd-" + std::to_string(geteuid())
                         : runtime + "/gpumemd";
}

}  // namespace

std::string DirectoryToServe(const std::string& given) {
  const std::string chosen = ChosenDirectory(given);
  return chosen.empty() ? OwnDirectory() : chosen;
}

std::string DirectoryToReach(const std::string& given) {
  if (std::string chosen = ChosenDirectory(given); !chosen.empty()) {
    return chosen;
  }
  // Under /tmp, another user could have put a socket there.
  const std::string own = OwnDirectory();
  struct stat socket{};
  const bool runs_own = lstat((own + kControlSocket).c_str(), &socket) == 0 &&
                        socket.st_uid == geteuid();
  return runs_own ? own : kNodeDirectory;
}

std::string DriverFilePrefix() {
  const std::string directory = Environment("GPUMEMD_DEVICE_DIR");
  return (directory.empty() ? "/dev" : directory) + "/nvidia";
}

}  // namespace gpumemd
