#include "daemon/devices/nvml.h"

#include <dlfcn.h>
#include <unistd.h>

#include <array>

#include "absl/strings/str_format.h"
#include "platform/directory.h"
#include "platform/status_macros.h"

namespace gpumemd {
namespace {

// nvml.h comes in a package of its own, so we declare what we call.
constexpr int kSuccess = 0;
constexpr int kTimeout = 10;
constexpr int kFunctionNotFound = 13;
constexpr int kGpuIsLost = 15;
constexpr uint64_t kDoubleBitEccEvent = 0x2;
constexpr uint64_t kXidEvent = 0x8;

struct EventData {
  void* device;
  uint64_t type;
  uint64_t data;
  unsigned gpu_instance;
  unsigned compute_instance;
};

void* Function(const char* name) {
  static void* const library = dlopen("libnvidia-ml.so.1", RTLD_NOW);
  return library == nullptr ? nullptr : dlsym(library, name);
}

template <typename... Arguments>
int Call(const char* name, Arguments... arguments) {
  void* function = Function(name);
  if (function == nullptr) return kFunctionNotFound;
  return reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
}

absl::Status Check(int result, const char* action) {
  if (result == kSuccess) return absl::OkStatus();
  const auto describe =
      reinterpret_cast<const char* (*)(int)>(Function("nvmlErrorString"));
  return absl::FailedPreconditionError(
      absl::StrFormat("NVML cannot %s: %s", action,
                      describe == nullptr ? "libnvidia-ml.so.1 was not found"
                                          : describe(result)));
}

absl::Status Start() {
  static const int started = Call("nvmlInitWithFlags", 0U);
  return Check(started, "start");
}

absl::StatusOr<void*> OpenDevice(const std::string& uuid) {
  RETURN_IF_ERROR(Start());
  void* device = nullptr;
  RETURN_IF_ERROR(
      Check(Call("nvmlDeviceGetHandleByUUID", uuid.c_str(), &device),
            "find the GPU"));
  return device;
}

std::optional<int> NumberOf(const std::string& uuid, const char* function) {
  const absl::StatusOr<void*> device = OpenDevice(uuid);
  unsigned number = 0;
  if (!device.ok() || Call(function, *device, &number) != kSuccess) return {};
  return number;
}

}  // namespace

absl::StatusOr<std::vector<NvmlGpu>> ListNvmlGpus() {
  RETURN_IF_ERROR(Start());
  unsigned count = 0;
  RETURN_IF_ERROR(
      Check(Call("nvmlDeviceGetCount_v2", &count), "count the GPUs"));
  std::vector<NvmlGpu> gpus;
  for (unsigned index = 0; index < count; ++index) {
    void* device = nullptr;
    std::array<char, 96> uuid{};
    // The count includes GPUs that we have no permission to open.
    if (Call("nvmlDeviceGetHandleByIndex_v2", index, &device) != kSuccess ||
        Call("nvmlDeviceGetUUID", device, uuid.data(), unsigned{uuid.size()}) !=
            kSuccess) {
      continue;
    }
    // A GPU without MIG refuses the question.
    unsigned mode = 0;
    unsigned pending = 0;
    const bool mig =
        Call("nvmlDeviceGetMigMode", device, &mode, &pending) == kSuccess &&
        mode != 0;
    gpus.push_back({uuid.data(), static_cast<int>(index), mig});
  }
  return gpus;
}

std::string DeviceFileOf(const std::string& uuid) {
  const std::optional<int> minor = NumberOf(uuid, "nvmlDeviceGetMinorNumber");
  if (!minor) return "";
  const std::string path = DriverFilePrefix() + std::to_string(*minor);
  return access(path.c_str(), F_OK) == 0 ? path : "";
}

std::optional<int> IndexOf(const std::string& uuid) {
  return NumberOf(uuid, "nvmlDeviceGetIndex");
}

absl::StatusOr<NvmlErrors> NvmlErrors::Subscribe(const std::string& uuid) {
  ASSIGN_OR_RETURN(void* device, OpenDevice(uuid));
  // A GPU without ECC refuses to be asked for its ECC events.
  uint64_t offered = 0;
  RETURN_IF_ERROR(
      Check(Call("nvmlDeviceGetSupportedEventTypes", device, &offered),
            "list the GPU's events"));
  const uint64_t wanted = kXidEvent | (offered & kDoubleBitEccEvent);
  NvmlErrors errors;
  RETURN_IF_ERROR(Check(Call("nvmlEventSetCreate", &errors.event_set_),
                        "create an event set"));
  RETURN_IF_ERROR(
      Check(Call("nvmlDeviceRegisterEvents", device, wanted, errors.event_set_),
            "subscribe to the GPU's errors"));
  return errors;
}

absl::StatusOr<std::optional<NvmlErrors::Error>> NvmlErrors::Await(
    absl::Duration timeout) const {
  EventData event{};
  const int result =
      Call("nvmlEventSetWait_v2", event_set_, &event,
           static_cast<unsigned>(absl::ToInt64Milliseconds(timeout)));
  if (result == kTimeout) return std::nullopt;
  if (result == kGpuIsLost) return Error{kGpuLostXid};
  RETURN_IF_ERROR(Check(result, "wait for the GPU's errors"));
  return Error{event.type == kXidEvent ? event.data : 0};
}

}  // namespace gpumemd
