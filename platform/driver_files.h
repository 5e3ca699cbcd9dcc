#ifndef GPUMEMD_PLATFORM_DRIVER_FILES_H_
#define GPUMEMD_PLATFORM_DRIVER_FILES_H_

namespace gpumemd {

// How many GPUs have a device file here. This needs neither CUDA nor NVML, so
// it also counts the GPUs that they cannot use.
int CountGpuFiles();

// Whether CUDA_VISIBLE_DEVICES asks for no GPU at all: it is empty or negative.
bool AllGpusAreHidden();

}  // namespace gpumemd

#endif  // GPUMEMD_PLATFORM_DRIVER_FILES_H_
