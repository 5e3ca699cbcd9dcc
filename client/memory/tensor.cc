#include "gpumemd/tensor.h"

#include "absl/strings/str_format.h"
#include "platform/text.h"
#include "proto/validation.h"

namespace gpumemd {

uint64_t DTypeSize(DType dtype) {
  return DataTypeOf(static_cast<int32_t>(dtype)).size;
}

std::string_view DTypeName(DType dtype) {
  return DataTypeOf(static_cast<int32_t>(dtype)).name;
}

absl::StatusOr<DType> ParseDType(std::string_view name) {
  std::string known;
  for (size_t value = 1; value < DataTypes().size(); ++value) {
    if (DataTypes()[value].name == name) return static_cast<DType>(value);
    known.append(known.empty() ? "" : ", ").append(DataTypes()[value].name);
  }
  return absl::InvalidArgumentError(
      absl::StrFormat("%s is no dtype; use one of %s", Quote(name), known));
}

}  // namespace gpumemd
