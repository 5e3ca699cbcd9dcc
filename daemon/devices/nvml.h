#ifndef GPUMEMD_DAEMON_DEVICES_NVML_H_
#define GPUMEMD_DAEMON_DEVICES_NVML_H_

#include <string>

// NVML, loaded at run time. It opens the GPU, so only the daemon's children
// call this.
namespace gpumemd {

// Such as "/dev/nvidia3"; empty if NVML does not say or the file is not there.
std::string DeviceFileOf(const std::string& uuid);

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_DEVICES_NVML_H_
