// Masks, compression and quantisation: checks the arguments, and runs a job.

#include <algorithm>
#include <initializer_list>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "client/worker/sparsity/dispatch.h"
#include "gpumemd/sparsity.h"
#include "platform/status_macros.h"

namespace gpumemd::sparsity {
namespace {

namespace jobs = kernels::sparsity;
using internal::WithKernels;
using kernels::FloatType;

absl::StatusOr<FloatType> WeightType(DType dtype) {
  if (dtype == DType::kFloat32) return FloatType::kFloat32;
  if (dtype == DType::kFloat16) return FloatType::kFloat16;
  if (dtype == DType::kBFloat16) return FloatType::kBFloat16;
  return absl::InvalidArgumentError(absl::StrFormat(
      "2:4 sparsity takes float32, float16 or bfloat16, not %s; convert the "
      "weight",
      std::string(DTypeName(dtype))));
}

absl::Status CheckPointers(std::initializer_list<const void*> pointers) {
  if (std::ranges::count(pointers, nullptr) == 0) return absl::OkStatus();
  return absl::InvalidArgumentError(
      "a tensor that has elements has a null pointer; allocate it first");
}

// Whether `whole` is made of runs of four elements, `stride` apart.
bool HoldsGroups(uint64_t whole, uint64_t stride) {
  return stride != 0 && whole % stride == 0 && whole / stride % 4 == 0;
}

absl::Status Run(Device device, const jobs::Job& job,
                 std::initializer_list<const void*> pointers, Stream stream) {
  if (std::visit([](const auto& body) { return body.count == 0; }, job)) {
    return absl::OkStatus();
  }
  RETURN_IF_ERROR(CheckPointers(pointers));
  return WithKernels(device, stream,
                     [&](const auto& kernels) { return kernels.Run(job); });
}

absl::StatusOr<FloatType> CheckedType(const Compressed& compressed) {
  if (compressed.size % 8 == 0) return WeightType(compressed.dtype);
  return absl::InvalidArgumentError(absl::StrFormat(
      "the compressed form holds a multiple of 8 elements, not %d; pad the "
      "weight, or keep it dense",
      compressed.size));
}

}  // namespace

absl::Status ComputeMask(Device device, const Weight& weight, Pattern pattern,
                         uint8_t* mask, uint32_t* fault, Stream stream) {
  ASSIGN_OR_RETURN(const FloatType type, WeightType(weight.dtype));
  if (pattern < Pattern::k1d || pattern > Pattern::k2dGreedy) {
    return absl::InvalidArgumentError("the pattern must be 0, 1 or 2");
  }
  if (weight.size == 0) return absl::OkStatus();
  RETURN_IF_ERROR(CheckPointers({weight.data, mask}));
  if (reinterpret_cast<uintptr_t>(mask) % 4 != 0) {
    return absl::InvalidArgumentError("a mask must be aligned to 4 bytes");
  }
  const bool flat = pattern == Pattern::k1d;
  const auto [inner, outer] =
      std::minmax(weight.channel_stride, weight.row_stride);
  if (flat ? !HoldsGroups(weight.size, weight.channel_stride)
           : !HoldsGroups(weight.size, outer) || !HoldsGroups(outer, inner)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%d elements with channels %d apart and rows %d apart do not divide "
        "into %s; check the strides, or keep the weight dense",
        weight.size, weight.channel_stride, weight.row_stride,
        flat ? "groups of 4" : "4x4 blocks"));
  }
  const jobs::MaskJob job = {weight.size / (flat ? 4 : 16),
                             weight.data,
                             type,
                             static_cast<jobs::Pattern>(pattern),
                             weight.size,
                             weight.channel_stride,
                             weight.row_stride,
                             reinterpret_cast<uint32_t*>(mask),
                             fault};
  return WithKernels(device, stream,
                     [&](const auto& kernels) { return kernels.Mask(job); });
}

absl::Status PackMask(Device device, const bool* kept, uint64_t size,
                      uint8_t* mask, Stream stream) {
  const auto* flags = reinterpret_cast<const uint8_t*>(kept);
  return Run(device, jobs::PackJob{(size + 7) / 8, flags, size, mask},
             {kept, mask}, stream);
}

absl::Status UnpackMask(Device device, const uint8_t* mask, uint64_t size,
                        bool* kept, Stream stream) {
  auto* flags = reinterpret_cast<uint8_t*>(kept);
  return Run(device, jobs::UnpackJob{size, mask, flags}, {kept, mask}, stream);
}

absl::Status ApplyMasks(Device device, std::span<const MaskedTensor> tensors,
                        Stream stream) {
  std::vector<jobs::Masked> table;
  table.reserve(tensors.size());
  for (const MaskedTensor& tensor : tensors) {
    const auto bytes = static_cast<uint32_t>(DTypeSize(tensor.dtype));
    if (bytes != 2 && bytes != 4 && bytes != 8) {
      return absl::InvalidArgumentError(
          absl::StrFormat("cannot mask %s; use a dtype of 2, 4 or 8 bytes",
                          std::string(DTypeName(tensor.dtype))));
    }
    if (tensor.size == 0) continue;
    RETURN_IF_ERROR(CheckPointers({tensor.data, tensor.mask}));
    table.push_back({tensor.data, tensor.mask, tensor.size, bytes});
  }
  return WithKernels(device, stream,
                     [&](const auto& kernels) { return kernels.Apply(table); });
}

absl::Status Compress(Device device, const void* dense,
                      const Compressed& compressed, uint32_t* fault,
                      Stream stream) {
  ASSIGN_OR_RETURN(const FloatType type, CheckedType(compressed));
  return Run(device,
             jobs::CompressJob{compressed.size / 8, dense, type,
                               compressed.values, compressed.metadata, fault},
             {dense, compressed.values, compressed.metadata}, stream);
}

absl::Status Decompress(Device device, const Compressed& compressed,
                        void* dense, uint32_t* fault, Stream stream) {
  ASSIGN_OR_RETURN(const FloatType type, CheckedType(compressed));
  return Run(device,
             jobs::DecompressJob{compressed.size / 4, compressed.values,
                                 compressed.metadata, type, dense, fault},
             {dense, compressed.values, compressed.metadata}, stream);
}

absl::Status Quantize(Device device, const void* values, DType dtype,
                      const Quantized& quantized, uint32_t* fault,
                      Stream stream) {
  ASSIGN_OR_RETURN(const FloatType type, WeightType(dtype));
  return Run(device,
             jobs::QuantizeJob{quantized.rows, values, type, quantized.columns,
                               quantized.values, quantized.scales, fault},
             {values, quantized.values, quantized.scales}, stream);
}

absl::Status Dequantize(Device device, const Quantized& quantized, void* values,
                        DType dtype, Stream stream) {
  ASSIGN_OR_RETURN(const FloatType type, WeightType(dtype));
  return Run(
      device,
      jobs::DequantizeJob{quantized.rows * quantized.columns, quantized.values,
                          quantized.scales, quantized.columns, type, values},
      {values, quantized.values, quantized.scales}, stream);
}

}  // namespace gpumemd::sparsity
