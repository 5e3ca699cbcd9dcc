#include "daemon/devices/nvml.h"

#include <dlfcn.h>
#include <unistd.h>

#include "platform/directory.h"

namespace gpumemd {
namespace {

// nvml.h comes in a package of its own, so we declare what we call.
constexpr int kSuccess = 0;
constexpr int kFunctionNotFound = 13;
constexpr unsigned kInitWithoutAttaching = 2;

template <typename... Arguments>
int Call(const char* name, Arguments... arguments) {
  static void* const library = dlopen("libnvidia-ml.so.1", RTLD_NOW);
  void* function = library == nullptr ? nullptr : dlsym(library, name);
  if (function == nullptr) return kFunctionNotFound;
  return reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
}

// Null on failure.
void* OpenDevice(const std::string& uuid) {
  static const int started = Call("nvmlInitWithFlags", kInitWithoutAttaching);
  void* device = nullptr;
  if (started == kSuccess) {
    Call("nvmlDeviceGetHandleByUUID", uuid.c_str(), &device);
  }
  return device;
}

}  // namespace

std::string DeviceFileOf(const std::string& uuid) {
  void* device = OpenDevice(uuid);
  unsigned minor = 0;
  if (device == nullptr ||
      Call("nvmlDeviceGetMinorNumber", device, &minor) != kSuccess) {
    return "";
  }
  const std::string path = DriverFilePrefix() + std::to_string(minor);
  return access(path.c_str(), F_OK) == 0 ? path : "";
}

}  // namespace gpumemd
