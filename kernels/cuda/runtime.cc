#include "kernels/cuda/runtime.h"

#include <dlfcn.h>

#include <string>

#include "absl/strings/str_cat.h"

namespace gpumemd::kernels::cuda {
namespace {

// The scope is undone through the driver, because cudaSetDevice(previous)
// would create a context of about 500 MiB on a GPU that may have none.
struct ContextCalls {
  int (*get)(void**) = nullptr;
  int (*set)(void*) = nullptr;
};

const ContextCalls& Contexts() {
  static const ContextCalls calls = []() -> ContextCalls {
    void* driver = dlopen("libcuda.so.1", RTLD_NOW);
    if (driver == nullptr) return {};
    return {reinterpret_cast<int (*)(void**)>(dlsym(driver, "cuCtxGetCurrent")),
            reinterpret_cast<int (*)(void*)>(dlsym(driver, "cuCtxSetCurrent"))};
  }();
  return calls;
}

}  // namespace

absl::Status ToStatus(cudaError_t error, std::string_view action) {
  if (error == cudaSuccess) return absl::OkStatus();
  cudaGetLastError();  // Or the next launch would report it again.
  const std::string cause = absl::StrCat("CUDA failed to ", std::string(action),
                                         ": ", cudaGetErrorString(error));
  switch (error) {
    case cudaErrorMemoryAllocation:
      return absl::ResourceExhaustedError(absl::StrCat(
          cause, "; free some memory, or run nvidia-smi to see who holds it"));
    case cudaErrorInvalidDevice:
    case cudaErrorNoDevice:
    case cudaErrorInsufficientDriver:
      return absl::NotFoundError(absl::StrCat(
          cause,
          "; check nvidia-smi and CUDA_VISIBLE_DEVICES, or use the host"));
    case cudaErrorNoKernelImageForDevice:
      return absl::FailedPreconditionError(absl::StrCat(
          cause, "; rebuild with this GPU's architecture in CUDAARCHS"));
    default:
      return absl::InternalError(cause);
  }
}

DeviceScope::DeviceScope(int ordinal) {
  if (Contexts().get != nullptr) Contexts().get(&previous_context_);
  error_ = cudaSetDevice(ordinal);
}

DeviceScope::~DeviceScope() {
  if (previous_context_ != nullptr) Contexts().set(previous_context_);
}

absl::StatusOr<Event> CreateEvent(int ordinal) {
  cudaEvent_t event = nullptr;
  absl::Status status = OnDevice(ordinal, "create an event", [&] {
    return cudaEventCreateWithFlags(&event, cudaEventDisableTiming);
  });
  if (!status.ok()) return status;
  return Event(event, Releaser(ordinal, cudaEventDestroy));
}

}  // namespace gpumemd::kernels::cuda
