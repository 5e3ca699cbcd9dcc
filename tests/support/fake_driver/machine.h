#ifndef GPUMEMD_TESTS_SUPPORT_FAKE_DRIVER_MACHINE_H_
#define GPUMEMD_TESTS_SUPPORT_FAKE_DRIVER_MACHINE_H_

#include <unistd.h>

#include <cstdlib>
#include <string>

// A machine with up to eight GPUs that are files in $GPUMEMD_DEVICE_DIR, for
// faults and for hardware that tests lack. Several processes share it:
//
//   nvidiaN            GPU N, from 0 up. Locked by each process that has it.
//   nvidia-memory-N-*  An allocation on it. Locked while anyone holds it.
//                      An agent's first, which it keeps, is N-anchor*.
//   context-PID        The GPUs on which that process has made a context.
//   errors-N           Pairs of 64-bit numbers: an NVML event's type and data.
//   faults             Two 64-bit numbers: the calls so far that could have
//                      failed, and the one that shall.
//
// These have their effect while they exist:
//
//   imex       Fabric handles work. Grows with each import.
//   stall      Pinning host memory waits. Each wait adds a byte.
//   no-nvml    NVML does not start.
//   not-ready  cuInit fails as it does before Fabric Manager runs, and goes on
//              failing in that process. Each failure adds a byte.
//   bounce     Copies need no access, as when the driver stages them.
//   mig-N      GPU N is in MIG mode, with one instance.
//   faulty-N   CUDA leaves GPU N out, though NVML lists it.
//   apart-N    GPU N is no other's peer.
//   crowded-N  GPU N is a peer, but can map no more of the others' memory.
//
// A process with FAKE_ALLOCATE_ON=N gets all its memory on GPU N, whichever it
// asks for.
namespace gpumemd::fake {

inline constexpr int kMostGpus = 8;
inline constexpr size_t kGpuBytes = size_t{256} << 20;

inline std::string PathOf(const std::string& name) {
  const char* directory = std::getenv("GPUMEMD_DEVICE_DIR");
  return std::string(directory == nullptr ? "" : directory) + "/" + name;
}

inline bool Exists(const std::string& name) {
  return access(PathOf(name).c_str(), F_OK) == 0;
}

inline bool Is(const std::string& state, int gpu) {
  return Exists(state + "-" + std::to_string(gpu));
}

inline int GpuCount() {
  int count = 0;
  while (count < kMostGpus && Exists("nvidia" + std::to_string(count))) ++count;
  return count;
}

inline std::string UuidOf(int gpu) {
  return "GPU-fa4e0000-0000-0000-0000-00000000000" + std::to_string(gpu);
}

}  // namespace gpumemd::fake

#endif  // GPUMEMD_TESTS_SUPPORT_FAKE_DRIVER_MACHINE_H_
