#ifndef GPUMEMD_PLATFORM_PLACEMENT_H_
#define GPUMEMD_PLATFORM_PLACEMENT_H_

#include "absl/status/status.h"
#include "platform/local_device.h"

namespace gpumemd {

// That the memory mapped in a GPU's `region` lies on that GPU, and not on a
// peer. Only for a process that sees one GPU: CUDA does not promise that an
// imported handle's ordinal means anything to the importer.
absl::Status CheckPlacement(const Region& region);

}  // namespace gpumemd

#endif  // GPUMEMD_PLATFORM_PLACEMENT_H_
