#ifndef GPUMEMD_DAEMON_DEVICES_NVML_H_
#define GPUMEMD_DAEMON_DEVICES_NVML_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

// NVML, loaded at run time. It opens the GPU, so only the daemon's children
// call this.
namespace gpumemd {

struct NvmlGpu {
  std::string uuid;
  int index = 0;
  bool mig = false;
};

// Every GPU that this process may open, whatever CUDA would show it.
absl::StatusOr<std::vector<NvmlGpu>> ListNvmlGpus();

// Such as "/dev/nvidia3"; empty if NVML does not say or the file is not there.
std::string DeviceFileOf(const std::string& uuid);

// The number that nvidia-smi shows, if NVML says.
std::optional<int> IndexOf(const std::string& uuid);

// A GPU's Xid and uncorrectable ECC errors, from now until the process ends.
class NvmlErrors {
 public:
  struct Error {
    // 0 for an uncorrectable ECC error.
    uint64_t xid = 0;
  };

  static absl::StatusOr<NvmlErrors> Subscribe(const std::string& uuid);

  // Unset if none came in time.
  absl::StatusOr<std::optional<Error>> Await(absl::Duration timeout) const;

 private:
  void* event_set_ = nullptr;
};

// The driver's Xid for a GPU that has fallen off the bus.
inline constexpr uint64_t kGpuLostXid = 79;

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_DEVICES_NVML_H_
