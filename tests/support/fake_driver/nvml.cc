// libnvidia-ml, as far as gpumemd calls it. It shows every GPU, whatever
// CUDA_VISIBLE_DEVICES says, and before CUDA can start.
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <array>
#include <cstdint>
#include <utility>

#include "tests/support/fake_driver/machine.h"

namespace gpumemd::fake {
namespace {

constexpr int kSuccess = 0;
constexpr int kInvalidArgument = 2;
constexpr int kNotSupported = 3;
constexpr int kNotFound = 6;
constexpr int kTimeout = 10;

// A device's handle points at its number.
constexpr std::array<unsigned, kMostGpus> kDevices = {0, 1, 2, 3, 4, 5, 6, 7};

// It follows one GPU.
struct EventSet {
  int file = -1;
  uint64_t types = 0;
};

struct EventData {
  const unsigned* device;
  uint64_t type;
  uint64_t data;
};

}  // namespace

extern "C" {

const char* nvmlErrorString(int result) {
  return result == kNotSupported ? "Not Supported" : "Not Found";
}

int nvmlInitWithFlags(unsigned) {
  return Exists("no-nvml") ? kNotSupported : kSuccess;
}

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = GpuCount();
  return kSuccess;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, const unsigned** device) {
  if (std::cmp_greater_equal(index, GpuCount())) return kInvalidArgument;
  *device = &kDevices[index];
  return kSuccess;
}

int nvmlDeviceGetUUID(const unsigned* device, char* uuid, unsigned length) {
  uuid[UuidOf(static_cast<int>(*device)).copy(uuid, length - 1)] = '\0';
  return kSuccess;
}

int nvmlDeviceGetMigMode(const unsigned* device, unsigned* current,
                         unsigned* pending) {
  *current = *pending = Is("mig", static_cast<int>(*device)) ? 1 : 0;
  return kSuccess;
}

int nvmlDeviceGetHandleByUUID(const char* uuid, const unsigned** device) {
  for (int gpu = 0; gpu < GpuCount(); ++gpu) {
    if (UuidOf(gpu) != uuid) continue;
    *device = &kDevices[gpu];
    return kSuccess;
  }
  return kNotFound;
}

int nvmlDeviceGetMinorNumber(const unsigned* device, unsigned* minor) {
  *minor = *device;
  return kSuccess;
}

int nvmlDeviceGetIndex(const unsigned* device, unsigned* index) {
  *index = *device;
  return kSuccess;
}

int nvmlDeviceGetSupportedEventTypes(const unsigned*, uint64_t* types) {
  *types = 0xF;
  return kSuccess;
}

int nvmlEventSetCreate(EventSet** set) {
  static EventSet only;
  *set = &only;
  return kSuccess;
}

int nvmlDeviceRegisterEvents(const unsigned* device, uint64_t types,
                             EventSet* set) {
  const std::string number = std::to_string(*device);
  // As the real one, it holds the GPU open from here on.
  flock(open(PathOf("nvidia" + number).c_str(), O_RDONLY | O_CLOEXEC), LOCK_SH);
  set->types = types;
  set->file = open(PathOf("errors-" + number).c_str(),
                   O_RDONLY | O_CREAT | O_CLOEXEC, 0666);
  return lseek(set->file, 0, SEEK_END) < 0 ? kNotFound : kSuccess;
}

int nvmlEventSetWait_v2(EventSet* set, EventData* event, unsigned timeout_ms) {
  constexpr unsigned kStepMs = 25;
  for (unsigned waited = 0; waited < timeout_ms; waited += kStepMs) {
    std::array<uint64_t, 2> record{};
    while (read(set->file, record.data(), sizeof(record)) == sizeof(record)) {
      if ((record[0] & set->types) == 0) continue;
      *event = {.type = record[0], .data = record[1]};
      return kSuccess;
    }
    usleep(kStepMs * 1000);
  }
  return kTimeout;
}

}  // extern "C"

}  // namespace gpumemd::fake
