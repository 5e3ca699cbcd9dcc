#include "client/worker/gradients/side_stream.h"

#include "client/worker/backend/backend.h"

namespace gpumemd {

absl::StatusOr<std::unique_ptr<SideStream>> SideStream::Create(Device device) {
  if (device.is_host()) return std::make_unique<SideStream>();
#if GPUMEMD_HAS_CUDA
  return MakeCudaSideStream(device.ordinal());
#else
  return BuiltWithoutCuda(device);
#endif
}

}  // namespace gpumemd
