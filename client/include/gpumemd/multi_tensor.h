#ifndef GPUMEMD_MULTI_TENSOR_H_
#define GPUMEMD_MULTI_TENSOR_H_

#include <cstdint>
#include <memory>
#include <span>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "gpumemd/device.h"
#include "gpumemd/tensor.h"

namespace gpumemd {

// A dense array on the device, of float32, float16 or bfloat16. An `x` with no
// data is left out, and a `y` with none is zero.
struct Operand {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
};

// The values are the C ABI's.
enum class Measure : int32_t { kSumOfSquares = 0, kLargestMagnitude = 1 };

// Arithmetic on lists of tensors of fixed sizes, in a launch or three however
// long the lists are. Every list has one operand per size, and every pointer is
// to device memory. Results have the same bits on every run. Not thread-safe;
// calls on different streams must be ordered by the caller.
class MultiTensor {
 public:
  class Impl;

  static absl::StatusOr<MultiTensor> Create(Device device,
                                            std::span<const uint64_t> sizes,
                                            Stream stream = nullptr);
  MultiTensor(MultiTensor&&) noexcept;
  MultiTensor& operator=(MultiTensor&&) noexcept;
  ~MultiTensor();

  // Sets `*total`, and if `each` is not null one value per tensor there.
  absl::Status Reduce(Measure measure, std::span<const Operand> x,
                      double* total, double* each = nullptr,
                      Stream stream = nullptr);

  // Scales `x` in place so that its norm is `max_norm` at most, as PyTorch
  // does. `*total` is from Reduce, perhaps combined over ranks since.
  absl::Status Clip(Measure measure, const double* total, double max_norm,
                    std::span<const Operand> x, Stream stream = nullptr);

  // out = a * x + b * y, in float32. `y` may be empty, and `out` may be `x` or
  // `y`. A `divisor` divides `a`. `*overflow` is set to 1 if a value of the
  // result is not finite, and otherwise left as it is.
  absl::Status Axpby(double a, std::span<const Operand> x, double b,
                     std::span<const Operand> y, std::span<const Operand> out,
                     const float* divisor = nullptr, float* overflow = nullptr,
                     Stream stream = nullptr);

 private:
  explicit MultiTensor(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace gpumemd

#endif  // GPUMEMD_MULTI_TENSOR_H_
