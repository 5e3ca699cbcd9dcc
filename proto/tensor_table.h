// Writes and reads the columns of a v1::TensorTable.

#ifndef GPUMEMD_PROTO_TENSOR_TABLE_H_
#define GPUMEMD_PROTO_TENSOR_TABLE_H_

#include <cstdint>
#include <string_view>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "gpumemd/v1/memory_service.pb.h"

namespace gpumemd {

// One row. It points into its table.
struct TensorRow {
  std::string_view name;
  int32_t dtype;
  absl::Span<const int64_t> shape;
  absl::Span<const int64_t> strides;
  uint64_t segment;
  uint64_t offset;
};

// Each tensor has as many strides as dimensions.
inline void AppendRows(
    const google::protobuf::RepeatedPtrField<v1::Tensor>& tensors,
    v1::TensorTable& table) {
  for (const v1::Tensor& tensor : tensors) {
    table.mutable_names()->append(tensor.name());
    table.add_name_sizes(tensor.name().size());
    table.add_dtypes(tensor.dtype());
    table.add_ranks(tensor.shape_size());
    table.mutable_shapes()->MergeFrom(tensor.shape());
    table.mutable_strides()->MergeFrom(tensor.strides());
    table.add_segments(tensor.segment());
    table.add_offsets(tensor.offset());
  }
}

// Calls `visit` with each TensorRow in turn.
template <typename Visit>
absl::Status ForEachRow(const v1::TensorTable& table, Visit visit) {
  const auto uneven = [] {
    return absl::InternalError("the daemon sent an uneven table of tensors");
  };
  const int rows = table.name_sizes_size();
  if (table.dtypes_size() != rows || table.ranks_size() != rows ||
      table.segments_size() != rows || table.offsets_size() != rows ||
      table.strides_size() != table.shapes_size()) {
    return uneven();
  }
  std::string_view names = table.names();
  absl::Span<const int64_t> shapes = table.shapes();
  absl::Span<const int64_t> strides = table.strides();
  for (int i = 0; i < rows; ++i) {
    const size_t name_size = table.name_sizes(i);
    const size_t rank = table.ranks(i);
    if (name_size > names.size() || rank > shapes.size()) return uneven();
    visit(TensorRow{names.substr(0, name_size), table.dtypes(i),
                    shapes.first(rank), strides.first(rank), table.segments(i),
                    table.offsets(i)});
    names.remove_prefix(name_size);
    shapes.remove_prefix(rank);
    strides.remove_prefix(rank);
  }
  return absl::OkStatus();
}

}  // namespace gpumemd

#endif  // GPUMEMD_PROTO_TENSOR_TABLE_H_
