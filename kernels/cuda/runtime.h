// What every caller of the CUDA runtime needs.

#ifndef GPUMEMD_KERNELS_CUDA_RUNTIME_H_
#define GPUMEMD_KERNELS_CUDA_RUNTIME_H_

#include <cuda_runtime_api.h>
#include <unistd.h>

#include <functional>
#include <memory>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace gpumemd::kernels::cuda {

// `action` completes "CUDA failed to ...".
absl::Status ToStatus(cudaError_t error, std::string_view action);

// Makes a GPU current on this thread until the end of the scope.
class DeviceScope {
 public:
  explicit DeviceScope(int ordinal);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

  cudaError_t error() const { return error_; }

 private:
  void* previous_context_ = nullptr;
  cudaError_t error_;
};

// Runs `call`, which returns a cudaError_t, with the GPU current.
template <typename Call>
absl::Status OnDevice(int ordinal, std::string_view action, Call&& call) {
  const DeviceScope scope(ordinal);
  return ToStatus(scope.error() != cudaSuccess ? scope.error() : call(),
                  action);
}

// A deleter. It ignores errors, which come only once CUDA has failed or shut
// down, and does nothing in a forked child, where CUDA must not be called.
template <typename Handle>
auto Releaser(int ordinal, cudaError_t (*release)(Handle)) {
  return [ordinal, release, owner = getpid()](Handle handle) {
    if (getpid() != owner) return;
    const DeviceScope scope(ordinal);
    release(handle);
  };
}

using Event = std::unique_ptr<CUevent_st, std::function<void(cudaEvent_t)>>;

absl::StatusOr<Event> CreateEvent(int ordinal);

}  // namespace gpumemd::kernels::cuda

#endif  // GPUMEMD_KERNELS_CUDA_RUNTIME_H_
