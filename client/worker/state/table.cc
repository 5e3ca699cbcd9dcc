#include "client/worker/state/table.h"

#include <algorithm>
#include <map>
#include <unordered_map>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/memory/spec_text.h"
#include "kernels/compact.h"
#include "platform/status_macros.h"
#include "platform/text.h"
#include "proto/limits.h"
#include "proto/validation.h"

namespace gpumemd::state {
namespace {

// Leaves room for the suffix that tells two storages of one name apart.
constexpr size_t kMaxNameBytes = kMaxTensorNameBytes - 24;

absl::Status Refuse(const StateTensor& tensor, const char* why) {
  return absl::InvalidArgumentError(Quote(tensor.spec.name) + " " + why);
}

// Fills in the strides, too.
absl::StatusOr<uint64_t> CheckedBytes(TensorSpec& spec) {
  std::vector<int64_t> strides;
  FillInStrides(spec, strides);
  spec.strides = std::move(strides);
  return TensorBytes(spec.name, static_cast<int32_t>(spec.dtype), spec.shape,
                     spec.strides);
}

absl::Status CheckSlice(StateTensor& tensor, uint64_t bytes) {
  if (!tensor.slice) {
    return tensor.bits ? Refuse(tensor, "has bits, so it needs a slice")
                       : absl::OkStatus();
  }
  if (tensor.bits && tensor.spec.dtype != DType::kUInt8) {
    return Refuse(tensor, "has bits, so it must be uint8");
  }
  StateSlice& slice = *tensor.slice;
  TensorSpec whole = {tensor.spec.name, DType::kUInt8, slice.whole_shape,
                      slice.whole_strides};
  ASSIGN_OR_RETURN(const uint64_t elements, CheckedBytes(whole));
  slice.whole_strides = std::move(whole.strides);
  const uint64_t held =
      tensor.bits ? 8 * bytes : bytes / DTypeSize(tensor.spec.dtype);
  if (slice.start > elements || slice.count > elements - slice.start ||
      slice.count > held) {
    return Refuse(tensor, "has a slice that goes past its end or its whole's");
  }
  return absl::OkStatus();
}

std::string Form(const StateTensor& tensor) {
  std::string form = DescribeSpec(tensor.spec);
  if (const auto& slice = tensor.slice; slice && !tensor.bits) {
    absl::StrAppend(&form, " at ", slice->start, " of [",
                    absl::StrJoin(slice->whole_shape, ", "), "]");
  }
  if (!tensor.storage.empty()) {
    absl::StrAppend(&form, " at byte ", tensor.storage_offset, " of ",
                    tensor.storage);
  }
  return form + (tensor.on_host ? " on the host" : "");
}

absl::Status Differs(const std::string& name, const std::string& was,
                     const std::string& now) {
  return absl::FailedPreconditionError(absl::StrCat(
      Printable(name), " was ", Printable(was), " and is now ", Printable(now),
      ". Its state is untouched: undo the change, use another name, or pass "
      "`fresh` to start over"));
}

}  // namespace

absl::StatusOr<std::shared_ptr<const Table>> Table::Create(StateTable table) {
  std::shared_ptr<Table> checked(new Table(std::move(table)));
  RETURN_IF_ERROR(checked->CheckTensors());
  RETURN_IF_ERROR(checked->GroupIntoBlocks());
  return checked;
}

absl::Status Table::CheckTensors() {
  std::unordered_map<std::string_view, size_t> by_name;
  by_name.reserve(given_.tensors.size());
  for (StateTensor& tensor : given_.tensors) {
    tensor.data = nullptr;
    for (const std::string* name :
         {&tensor.spec.name, &tensor.storage, &tensor.whole}) {
      if (name->empty() && name != &tensor.spec.name) continue;
      RETURN_IF_ERROR(CheckName("a tensor's name", *name, kMaxNameBytes));
    }
    if (!by_name.emplace(tensor.spec.name, bytes_of_.size()).second) {
      return Refuse(tensor, "is listed twice; give each tensor once");
    }
    if (tensor.role < StateRole::kWeight || tensor.role > StateRole::kBuffer) {
      return Refuse(tensor, "has an unknown role");
    }
    ASSIGN_OR_RETURN(bytes_of_.emplace_back(), CheckedBytes(tensor.spec));
    RETURN_IF_ERROR(CheckSlice(tensor, bytes_of_.back()));
    if (tensor.storage_offset % DTypeSize(tensor.spec.dtype) != 0 ||
        std::max(tensor.storage_offset, tensor.storage_bytes) >
            kMaxSegmentBytes) {
      return Refuse(tensor, "has an invalid place in its storage");
    }
  }
  for (size_t i = 0; i < given_.tensors.size(); ++i) {
    const StateTensor& tensor = given_.tensors[i];
    if (tensor.scales.empty()) continue;
    const auto scales = by_name.find(tensor.scales);
    const DType dtype = tensor.spec.dtype;
    const bool compact = dtype == DType::kInt8 || dtype == DType::kUInt8;
    const bool narrow = dtype == DType::kFloat16 || dtype == DType::kBFloat16;
    const uint64_t bytes_per_scale =
        compact ? kernels::kCompactGroup : 2 * kernels::kScaleBlock;
    if (!(narrow || compact) || scales == by_name.end() ||
        bytes_of_[scales->second] / 4 * bytes_per_scale < bytes_of_[i]) {
      return Refuse(tensor,
                    "must be a 16-bit float or a compact moment, with enough "
                    "scales in the table");
    }
  }
  return absl::OkStatus();
}

absl::Status Table::GroupIntoBlocks() {
  std::unordered_map<std::string_view, size_t> by_name;
  by_name.reserve(given_.tensors.size());
  block_of_.resize(given_.tensors.size());
  for (const bool on_host : {false, true}) {
    for (size_t i = 0; i < given_.tensors.size(); ++i) {
      const StateTensor& tensor = given_.tensors[i];
      if (tensor.on_host != on_host) continue;
      const std::string& name =
          tensor.storage.empty() ? tensor.spec.name : tensor.storage;
      const auto [found, is_new] = by_name.emplace(name, blocks_.size());
      if (is_new) blocks_.push_back({name, 0, i, tensor.spec.dtype, on_host});
      Block& block = blocks_[block_of_[i] = found->second];
      if (block.on_host != on_host) {
        return Refuse(tensor, "shares a storage with another device's tensor");
      }
      block.bytes = std::max({block.bytes, tensor.storage_bytes,
                              tensor.storage_offset + bytes_of_[i]});
      if (block.dtype != tensor.spec.dtype) block.dtype = DType::kUInt8;
      block.frozen &= tensor.frozen;
      block.buffer &= tensor.role == StateRole::kBuffer;
      block.tensors.push_back(i);
      block.plain = is_new && block.bytes == bytes_of_[i];
      block.shared |= !tensor.shared_pool.empty();
      if (block.shared && (!block.plain || tensor.slice || tensor.per_rank ||
                           !tensor.scales.empty() || block.bytes == 0)) {
        return Refuse(tensor,
                      "lies in a shared pool, so it must be whole, not empty, "
                      "and alone in its storage");
      }
    }
  }
  return absl::OkStatus();
}

absl::Status CompareTables(const Table& stored, const Table& given,
                           bool fewer_settings) {
  std::map<std::string_view, const StateTensor*> tensors;
  for (const StateTensor& tensor : stored.tensors()) {
    tensors[tensor.spec.name] = &tensor;
  }
  for (const StateTensor& tensor : given.tensors()) {
    const auto found = tensors.find(tensor.spec.name);
    const std::string was =
        found == tensors.end() ? "absent" : Form(*found->second);
    if (was != Form(tensor))
      return Differs(tensor.spec.name, was, Form(tensor));
  }
  const auto& settings = stored.given().settings;
  std::map<std::string, std::string> unmatched(settings.begin(),
                                               settings.end());
  for (const auto& [name, now] : given.given().settings) {
    const auto was = unmatched.extract(name);
    if (was.empty() ? !fewer_settings : was.mapped() != now) {
      return Differs(name, was.empty() ? "absent" : was.mapped(), now);
    }
  }
  if (unmatched.empty()) return absl::OkStatus();
  return Differs(unmatched.begin()->first, unmatched.begin()->second, "absent");
}

}  // namespace gpumemd::state
