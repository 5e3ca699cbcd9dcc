#include "gpumemd/multi_tensor.h"

#include <utility>
#include <vector>

#include "client/capi/boundary.h"

struct gpumemd_multi_tensor {
  gpumemd::MultiTensor list;
  uint64_t count;
};

using gpumemd::Measure;
using gpumemd::capi::AsStream;
using gpumemd::capi::Guard;

namespace {

absl::StatusOr<std::vector<gpumemd::Operand>> FromC(
    const gpumemd_multi_tensor* list, const gpumemd_operands* operands) {
  REQUIRE(list);
  REQUIRE(operands);
  REQUIRE_ARRAY(operands->data, list->count);
  REQUIRE_ARRAY(operands->dtypes, list->count);
  std::vector<gpumemd::Operand> converted(list->count);
  for (uint64_t i = 0; i < list->count; ++i) {
    converted[i] = {operands->data[i],
                    static_cast<gpumemd::DType>(operands->dtypes[i])};
  }
  return converted;
}

}  // namespace

int gpumemd_multi_tensor_create(const char* device, const uint64_t* sizes,
                                uint64_t count, void* stream,
                                gpumemd_multi_tensor** list) {
  return Guard([&]() -> absl::Status {
    REQUIRE(device);
    REQUIRE_ARRAY(sizes, count);
    REQUIRE(list);
    ASSIGN_OR_RETURN(const auto parsed, gpumemd::Device::Parse(device));
    ASSIGN_OR_RETURN(
        auto created,
        gpumemd::MultiTensor::Create(parsed, {sizes, count}, AsStream(stream)));
    *list = new gpumemd_multi_tensor{std::move(created), count};
    return absl::OkStatus();
  });
}

void gpumemd_multi_tensor_release(gpumemd_multi_tensor* list) { delete list; }

int gpumemd_multi_tensor_reduce(gpumemd_multi_tensor* list, int32_t measure,
                                const gpumemd_operands* x, double* total,
                                double* each, void* stream) {
  return Guard([&]() -> absl::Status {
    ASSIGN_OR_RETURN(const auto xs, FromC(list, x));
    return list->list.Reduce(static_cast<Measure>(measure), xs, total, each,
                             AsStream(stream));
  });
}

int gpumemd_multi_tensor_clip(gpumemd_multi_tensor* list, int32_t measure,
                              const double* total, double max_norm,
                              const gpumemd_operands* x, void* stream) {
  return Guard([&]() -> absl::Status {
    ASSIGN_OR_RETURN(const auto xs, FromC(list, x));
    return list->list.Clip(static_cast<Measure>(measure), total, max_norm, xs,
                           AsStream(stream));
  });
}

int gpumemd_multi_tensor_axpby(gpumemd_multi_tensor* list, double a,
                               const gpumemd_operands* x, double b,
                               const gpumemd_operands* y,
                               const gpumemd_operands* out,
                               const float* divisor, float* overflow,
                               void* stream) {
  return Guard([&]() -> absl::Status {
    ASSIGN_OR_RETURN(const auto xs, FromC(list, x));
    ASSIGN_OR_RETURN(const auto outs, FromC(list, out));
    std::vector<gpumemd::Operand> ys;
    if (y != nullptr) {
      ASSIGN_OR_RETURN(ys, FromC(list, y));
    }
    return list->list.Axpby(a, xs, b, ys, outs, divisor, overflow,
                            AsStream(stream));
  });
}
