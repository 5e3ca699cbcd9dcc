#include <dlpack/dlpack.h>

#include <memory>
#include <span>
#include <vector>

#include "client/capi/boundary.h"

namespace {

using gpumemd::DType;

// DLPack 0.8's kDLBool; Debian 12 has the header of 0.6.
constexpr uint8_t kBoolCode = 6;

uint8_t TypeCode(DType dtype) {
  switch (dtype) {
    case DType::kFloat16:
    case DType::kFloat32:
    case DType::kFloat64:
      return kDLFloat;
    case DType::kBFloat16:
      return kDLBfloat;
    case DType::kInt8:
    case DType::kInt16:
    case DType::kInt32:
    case DType::kInt64:
      return kDLInt;
    case DType::kComplex64:
    case DType::kComplex128:
      return kDLComplex;
    case DType::kBool:
      return kBoolCode;
    default:
      return kDLUInt;
  }
}

class Export {
 public:
  explicit Export(const gpumemd::Tensor& tensor) : tensor_(tensor) {
    const gpumemd::TensorSpec& spec = tensor_.spec();
    const gpumemd::Device device = tensor_.device();
    managed_.dl_tensor = {
        .data = tensor_.data(),
        .device = device.is_host() ? DLDevice{kDLCPU, 0}
                                   : DLDevice{kDLCUDA, device.ordinal()},
        .ndim = static_cast<int>(spec.shape.size()),
        .dtype = {TypeCode(spec.dtype),
                  static_cast<uint8_t>(8 * DTypeSize(spec.dtype)), 1},
        .shape = const_cast<int64_t*>(spec.shape.data()),
        .strides = const_cast<int64_t*>(spec.strides.data()),
    };
    managed_.manager_ctx = this;
    managed_.deleter = [](DLManagedTensor* self) {
      delete static_cast<Export*>(self->manager_ctx);
    };
  }

  DLManagedTensor* managed() { return &managed_; }

 private:
  gpumemd::Tensor tensor_;
  DLManagedTensor managed_ = {};
};

}  // namespace

int gpumemd_tensors_export(gpumemd_tensor* const* tensors, uint64_t count,
                           DLManagedTensor** exported) {
  return gpumemd::capi::Guard([&] {
    REQUIRE_ARRAY(tensors, count);
    REQUIRE_ARRAY(exported, count);
    std::vector<std::unique_ptr<Export>> exports;
    for (const gpumemd_tensor* tensor : std::span(tensors, count)) {
      REQUIRE(tensor);
      exports.push_back(std::make_unique<Export>(tensor->tensor));
    }
    for (auto& each : exports) *exported++ = each.release()->managed();
    return absl::OkStatus();
  });
}

void gpumemd_export_release(DLManagedTensor* exported) {
  if (exported != nullptr) exported->deleter(exported);
}
