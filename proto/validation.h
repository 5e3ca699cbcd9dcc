#ifndef GPUMEMD_PROTO_VALIDATION_H_
#define GPUMEMD_PROTO_VALIDATION_H_

#include <cstdint>
#include <span>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/types/span.h"

// The rules for names and layouts, which both ends of the wire apply.
namespace gpumemd {

// A name is plain text of 1 to `max_bytes` bytes. `what` is as "a pool's name".
absl::Status CheckName(std::string_view what, std::string_view name,
                       size_t max_bytes);
// It may be empty.
absl::Status CheckRequestId(std::string_view request_id);
absl::Status CheckLabel(std::string_view key, std::string_view value);

struct DataTypeInfo {
  std::string_view name;
  uint64_t size = 0;
};
// By value of v1::DataType, from 0, which has size 0.
std::span<const DataTypeInfo> DataTypes();
// The entry for 0 if `dtype` is none.
const DataTypeInfo& DataTypeOf(int32_t dtype);

// Checks a tensor, and returns the bytes from its first element to the end of
// its last.
absl::StatusOr<uint64_t> TensorBytes(std::string_view name, int32_t dtype,
                                     absl::Span<const int64_t> shape,
                                     absl::Span<const int64_t> strides);

}  // namespace gpumemd

#endif  // GPUMEMD_PROTO_VALIDATION_H_
