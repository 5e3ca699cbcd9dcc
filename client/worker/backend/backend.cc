#include "client/worker/backend/backend.h"

#include <memory>

#include "absl/strings/str_cat.h"

namespace gpumemd {

absl::Status BuiltWithoutCuda(Device device) {
  return absl::NotFoundError(absl::StrCat(
      "cannot use ", device.ToString(),
      ": gpumemd was built without CUDA; rebuild it with GPUMEMD_CUDA=ON"));
}

absl::StatusOr<std::unique_ptr<kernels::Kernels>> MakeKernels(Device device) {
  if (device.is_host()) return kernels::MakeCpuKernels();
#if GPUMEMD_HAS_CUDA
  return kernels::MakeCudaKernels(device.ordinal());
#else
  return BuiltWithoutCuda(device);
#endif
}

absl::StatusOr<std::unique_ptr<Backend>> Backend::Create(Device device) {
  if (device.is_host()) return MakeHostBackend();
#if GPUMEMD_HAS_CUDA
  return MakeCudaBackend(device.ordinal());
#else
  return BuiltWithoutCuda(device);
#endif
}

}  // namespace gpumemd
