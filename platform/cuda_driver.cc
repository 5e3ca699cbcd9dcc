#include "platform/cuda_driver.h"

#include <dlfcn.h>

#include "absl/strings/str_format.h"

#define GPUMEMD_STRING(name) #name

namespace gpumemd {
namespace {

absl::StatusOr<CudaDriver> Load() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) {
    return absl::NotFoundError(
        absl::StrFormat("no NVIDIA driver was found (%s)", dlerror()));
  }
  CudaDriver driver;
  const char* missing = nullptr;
  const auto resolve = [&]<typename Function>(Function& function,
                                              const char* name) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    if (function == nullptr) missing = name;
  };
#define GPUMEMD_RESOLVE(name) resolve(driver.name, GPUMEMD_STRING(name));
  GPUMEMD_CUDA_FUNCTIONS(GPUMEMD_RESOLVE)
#undef GPUMEMD_RESOLVE
  if (missing != nullptr) {
    return absl::NotFoundError(absl::StrFormat(
        "the NVIDIA driver lacks %s; install version 535 or later", missing));
  }
  if (const CUresult result = driver.cuInit(0); result != CUDA_SUCCESS) {
    return absl::NotFoundError(
        absl::StrFormat("%s; %s", driver.Check(result, "start CUDA").message(),
                        result == CUDA_ERROR_SYSTEM_NOT_READY
                            ? "check that nvidia-fabricmanager runs"
                            : "check nvidia-smi and CUDA_VISIBLE_DEVICES"));
  }
  return driver;
}

}  // namespace

const absl::StatusOr<CudaDriver>& CudaDriver::Get() {
  static const auto* const driver = new absl::StatusOr<CudaDriver>(Load());
  return *driver;
}

absl::Status CudaDriver::Check(CUresult result, std::string_view action) const {
  if (result == CUDA_SUCCESS) return absl::OkStatus();
  if (result == CUDA_ERROR_OUT_OF_MEMORY) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "cannot %s: the GPU is out of memory; nvidia-smi and `gpumemctl "
        "status` show who holds it",
        action));
  }
  const char* name = nullptr;
  cuGetErrorName(result, &name);
  return absl::InternalError(absl::StrFormat(
      "cannot %s: %s", action, name == nullptr ? "unknown CUDA error" : name));
}

}  // namespace gpumemd
