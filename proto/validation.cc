#include "proto/validation.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "platform/status_macros.h"
#include "platform/text.h"
#include "proto/limits.h"

namespace gpumemd {

absl::Status CheckName(std::string_view what, std::string_view name,
                       size_t max_bytes) {
  if (name.empty() || name.size() > max_bytes) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s must have 1 to %d bytes, and %s has %d", what,
                        max_bytes, Quote(name), name.size()));
  }
  if (!IsPlainText(name)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s must be UTF-8 without control characters, unlike %s", what,
        Quote(name)));
  }
  return absl::OkStatus();
}

absl::Status CheckRequestId(std::string_view request_id) {
  return request_id.empty()
             ? absl::OkStatus()
             : CheckName("a request_id", request_id, kMaxRequestIdBytes);
}

absl::Status CheckLabel(std::string_view key, std::string_view value) {
  RETURN_IF_ERROR(CheckName("a label's key", key, kMaxPoolNameBytes));
  return value.empty() ? absl::OkStatus()
                       : CheckName("a label's value", value, kMaxLabelBytes);
}

std::span<const DataTypeInfo> DataTypes() {
  static constexpr auto kTypes = std::to_array<DataTypeInfo>({
      {"unknown", 0},
      {"float32", 4},
      {"float16", 2},
      {"bfloat16", 2},
      {"float64", 8},
      {"int8", 1},
      {"int16", 2},
      {"int32", 4},
      {"int64", 8},
      {"uint8", 1},
      {"bool", 1},
      {"complex64", 8},
      {"complex128", 16},
      {"float8_e4m3fn", 1},
      {"float8_e5m2", 1},
      {"uint16", 2},
      {"uint32", 4},
      {"uint64", 8},
      {"float8_e4m3fnuz", 1},
      {"float8_e5m2fnuz", 1},
      {"float8_e8m0fnu", 1},
      {"float4_e2m1fn_x2", 1},
  });
  return kTypes;
}

const DataTypeInfo& DataTypeOf(int32_t dtype) {
  const std::span<const DataTypeInfo> types = DataTypes();
  return types[dtype > 0 && dtype < std::ssize(types) ? dtype : 0];
}

absl::StatusOr<uint64_t> TensorBytes(std::string_view name, int32_t dtype,
                                     absl::Span<const int64_t> shape,
                                     absl::Span<const int64_t> strides) {
  RETURN_IF_ERROR(CheckName("a tensor's name", name, kMaxTensorNameBytes));
  const auto invalid = [&](const std::string& fault) {
    return absl::InvalidArgumentError("tensor " + Quote(name) + " " + fault);
  };
  const uint64_t element_bytes = DataTypeOf(dtype).size;
  if (element_bytes == 0) {
    return invalid(absl::StrFormat("has the unknown dtype %d", dtype));
  }
  if (shape.size() > kMaxDimensions) {
    return invalid(absl::StrFormat("has %d dimensions; the limit is %d",
                                   shape.size(), kMaxDimensions));
  }
  if (strides.size() != shape.size()) {
    return invalid(absl::StrFormat("has %d dimensions but %d strides",
                                   shape.size(), strides.size()));
  }
  const auto negative = [](int64_t value) { return value < 0; };
  if (std::ranges::any_of(shape, negative) ||
      std::ranges::any_of(strides, negative)) {
    return invalid("has a negative size or stride; each must be 0 or more");
  }
  if (std::ranges::find(shape, 0) != shape.end()) return 0;
  uint64_t elements = 1;
  for (size_t i = 0; i < shape.size(); ++i) {
    uint64_t reach = 0;
    if (__builtin_mul_overflow(shape[i] - 1, strides[i], &reach) ||
        __builtin_add_overflow(elements, reach, &elements) ||
        elements > kMaxSegmentBytes / element_bytes) {
      return invalid(absl::StrFormat(
          "of shape [%s] exceeds the limit of %s; check the shape",
          absl::StrJoin(shape, ", "), FormatBytes(kMaxSegmentBytes)));
    }
  }
  return elements * element_bytes;
}

}  // namespace gpumemd
