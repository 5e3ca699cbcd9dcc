#include "client/worker/sparsity/linear.h"

#include <string>

#include "absl/strings/str_format.h"
#include "client/worker/backend/backend.h"

namespace gpumemd::sparsity {

absl::StatusOr<std::unique_ptr<Linear>> Linear::Create(
    Device device, const Options& options, [[maybe_unused]] Stream stream) {
  if (options.dtype != DType::kFloat16 && options.dtype != DType::kBFloat16) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "a sparse Linear takes float16 or bfloat16, not %s; convert it",
        std::string(DTypeName(options.dtype))));
  }
  const auto fits = [](uint64_t size) {
    return size != 0 && size % 16 == 0 && size < uint64_t{1} << 31;
  };
  if (!fits(options.outputs) || !fits(options.inputs)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "a sparse Linear's sizes must be multiples of 16, not %d outputs and "
        "%d inputs; pad it, or keep it dense",
        options.outputs, options.inputs));
  }
  if (options.weight == nullptr ||
      reinterpret_cast<uintptr_t>(options.weight) % 16 != 0 ||
      reinterpret_cast<uintptr_t>(options.bias) % 16 != 0) {
    return absl::InvalidArgumentError(
        "a sparse Linear needs a weight, which like its bias is aligned to 16 "
        "bytes; copy them");
  }
  if (device.is_host()) {
    return absl::FailedPreconditionError(
        "the host has no sparse tensor cores; use a GPU, or a dense product");
  }
#if GPUMEMD_HAS_CUDA
  return internal::MakeCudaLinear(device.ordinal(), options, stream);
#else
  return BuiltWithoutCuda(device);
#endif
}

}  // namespace gpumemd::sparsity
