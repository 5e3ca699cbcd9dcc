#ifndef GPUMEMD_CLIENT_MEMORY_LOCAL_DEVICES_H_
#define GPUMEMD_CLIENT_MEMORY_LOCAL_DEVICES_H_

#include "absl/status/statusor.h"
#include "gpumemd/device.h"
#include "platform/local_device.h"

namespace gpumemd {

// NOT_FOUND if this process sees no such GPU.
absl::StatusOr<LocalDevice*> LocalDeviceOf(Device device);

}  // namespace gpumemd

#endif  // GPUMEMD_CLIENT_MEMORY_LOCAL_DEVICES_H_
