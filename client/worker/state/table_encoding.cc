#include <utility>

#include "client/worker/state/table.h"
#include "client/worker/state/table.pb.h"
#include "platform/errors.h"

namespace gpumemd::state {
namespace {

void Write(const StateTensor& tensor, stored::Tensor& into) {
  const TensorSpec& spec = tensor.spec;
  into.set_name(spec.name);
  into.set_dtype(static_cast<int32_t>(spec.dtype));
  into.mutable_shape()->Add(spec.shape.begin(), spec.shape.end());
  into.mutable_strides()->Add(spec.strides.begin(), spec.strides.end());
  into.set_role(static_cast<int32_t>(tensor.role));
  into.set_on_host(tensor.on_host);
  into.set_frozen(tensor.frozen);
  into.set_allow_non_finite(tensor.allow_non_finite);
  into.set_storage(tensor.storage);
  into.set_storage_offset(tensor.storage_offset);
  into.set_storage_bytes(tensor.storage_bytes);
  into.set_whole(tensor.whole);
  into.set_per_rank(tensor.per_rank);
  into.set_bits(tensor.bits);
  into.set_scales(tensor.scales);
  into.set_shared_pool(tensor.shared_pool);
  into.set_shared_name(tensor.shared_name);
  if (!tensor.slice) return;
  const auto& [shape, strides, start, count] = *tensor.slice;
  stored::Slice& slice = *into.mutable_slice();
  slice.mutable_whole_shape()->Add(shape.begin(), shape.end());
  slice.mutable_whole_strides()->Add(strides.begin(), strides.end());
  slice.set_start(start);
  slice.set_count(count);
}

std::vector<int64_t> Numbers(const auto& field) {
  return {field.begin(), field.end()};
}

StateTensor Read(const stored::Tensor& from) {
  StateTensor tensor = {
      .spec = {from.name(), static_cast<DType>(from.dtype()),
               Numbers(from.shape()), Numbers(from.strides())},
      .role = static_cast<StateRole>(from.role()),
      .on_host = from.on_host(),
      .frozen = from.frozen(),
      .allow_non_finite = from.allow_non_finite(),
      .storage = from.storage(),
      .storage_offset = from.storage_offset(),
      .storage_bytes = from.storage_bytes(),
      .whole = from.whole(),
      .per_rank = from.per_rank(),
      .bits = from.bits(),
      .scales = from.scales(),
      .shared_pool = from.shared_pool(),
      .shared_name = from.shared_name()};
  if (from.has_slice()) {
    const stored::Slice& slice = from.slice();
    tensor.slice = {Numbers(slice.whole_shape()),
                    Numbers(slice.whole_strides()), slice.start(),
                    slice.count()};
  }
  return tensor;
}

}  // namespace

std::string Table::Encode() const {
  stored::Table table;
  for (const StateTensor& tensor : given_.tensors) {
    Write(tensor, *table.add_tensors());
  }
  for (const auto& [name, value] : given_.settings) {
    stored::Setting& setting = *table.add_settings();
    setting.set_name(name);
    setting.set_value(value);
  }
  table.set_description(given_.description);
  return table.SerializeAsString();
}

absl::StatusOr<std::shared_ptr<const Table>> Table::Decode(
    std::string_view bytes) {
  stored::Table stored;
  if (!stored.ParseFromString(std::string(bytes))) {
    return absl::DataLossError("its table of tensors is damaged");
  }
  StateTable table = {.description = stored.description()};
  table.tensors.reserve(stored.tensors_size());
  for (const stored::Tensor& tensor : stored.tensors()) {
    table.tensors.push_back(Read(tensor));
  }
  for (const stored::Setting& setting : stored.settings()) {
    table.settings.emplace_back(setting.name(), setting.value());
  }
  auto checked = Create(std::move(table));
  if (checked.ok()) return checked;
  return absl::DataLossError("its table of tensors is damaged: " +
                             MessageOf(checked.status()));
}

}  // namespace gpumemd::state
