#ifndef GPUMEMD_DEVICE_H_
#define GPUMEMD_DEVICE_H_

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

struct CUstream_st;

namespace gpumemd {

// A cudaStream_t. Null is the default stream. The host back end ignores it:
// work there is done when the call returns.
using Stream = CUstream_st*;

// Where memory lives: the host, or a GPU as this process numbers them.
class Device {
 public:
  static constexpr Device Host() { return Device(kHost); }
  static constexpr Device Gpu(int ordinal) { return Device(ordinal); }

  // Takes "host" or "cpu", "cuda" (GPU 0), "cuda:N" or a UUID ("GPU-...").
  static absl::StatusOr<Device> Parse(std::string_view text);

  // The number of GPUs that this process can use; 0 without a driver or in a
  // build without CUDA. Creates no CUDA context.
  static int GpuCount();

  constexpr bool is_host() const { return ordinal_ == kHost; }
  // The CUDA ordinal; -1 for the host.
  constexpr int ordinal() const { return ordinal_; }
  // "host" or "cuda:N".
  std::string ToString() const {
    return is_host() ? "host" : "cuda:" + std::to_string(ordinal_);
  }

  friend constexpr bool operator==(Device, Device) = default;

 private:
  static constexpr int kHost = -1;
  explicit constexpr Device(int ordinal) : ordinal_(ordinal) {}

  int ordinal_;
};

}  // namespace gpumemd

#endif  // GPUMEMD_DEVICE_H_
