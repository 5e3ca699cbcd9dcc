#include "platform/local_device.h"
#include "platform/placement.h"

namespace gpumemd {

const absl::StatusOr<std::vector<LocalDevice*>>& VisibleGpus() {
  static const auto* const none =
      new absl::StatusOr<std::vector<LocalDevice*>>(absl::UnimplementedError(
          "gpumemd was built without CUDA; rebuild it where the CUDA toolkit "
          "and nccl.h are installed"));
  return *none;
}

absl::Status CheckPlacement(const Region&) { return VisibleGpus().status(); }

int CudaDriverVersion() { return 0; }

}  // namespace gpumemd
