// libnvidia-ml, as far as gpumemd calls it.
#include <array>

#include "tests/support/fake_driver/machine.h"

namespace gpumemd::fake {
namespace {

constexpr int kSuccess = 0;
constexpr int kNotFound = 6;

// A device's handle points at its number.
constexpr std::array<unsigned, kGpuCount> kDevices = {0, 1};

}  // namespace

extern "C" {

int nvmlInitWithFlags(unsigned) { return kSuccess; }

int nvmlDeviceGetHandleByUUID(const char* uuid, const unsigned** device) {
  for (int gpu = 0; gpu < kGpuCount; ++gpu) {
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

}  // extern "C"

}  // namespace gpumemd::fake
