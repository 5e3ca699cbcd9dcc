#ifndef GPUMEMD_TESTS_SUPPORT_FAKE_DRIVER_MACHINE_H_
#define GPUMEMD_TESTS_SUPPORT_FAKE_DRIVER_MACHINE_H_

#include <cstdlib>
#include <string>

// A machine with GPUs that are files in $GPUMEMD_DEVICE_DIR, for faults and for
// hardware that tests lack. Several processes share it:
//
//   nvidiaN           GPU N. Locked by each process that has it open.
//   nvidia-memory-N-* An allocation on it. Locked while anyone holds it.
//                   An agent's first, which it keeps, is N-anchor*.
//   context-PID       That process has made a context.
//   imex              If there, fabric handles work. Grows with each import.
//   stall           While there, pinning host memory waits. Each wait adds a
//   byte. errors-N          Pairs of 64-bit numbers: an NVML event's type and
//   data. no-nvml           If there, NVML does not start. faults Two 64-bit
//   numbers: the calls so far that could have
//                     failed, and the one that shall.
namespace gpumemd::fake {

inline constexpr int kGpuCount = 2;
inline constexpr size_t kGpuBytes = size_t{256} << 20;

inline std::string PathOf(const std::string& name) {
  const char* directory = std::getenv("GPUMEMD_DEVICE_DIR");
  return std::string(directory == nullptr ? "" : directory) + "/" + name;
}

inline std::string UuidOf(int gpu) {
  return "GPU-fa4e0000-0000-0000-0000-00000000000" + std::to_string(gpu);
}

}  // namespace gpumemd::fake

#endif  // GPUMEMD_TESTS_SUPPORT_FAKE_DRIVER_MACHINE_H_
