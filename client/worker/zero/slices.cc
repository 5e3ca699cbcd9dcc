#include "client/worker/zero/slices.h"

#include <cstdint>
#include <tuple>

#include "absl/strings/str_format.h"

namespace gpumemd::zero {
namespace {

auto Form(const ShardedSlice& slice) {
  return std::tie(slice.parameter, slice.array, slice.start, slice.count,
                  slice.dtype, slice.size, slice.scale_count);
}

bool IsUsable(const void* address, uint64_t alignment) {
  return address != nullptr &&
         reinterpret_cast<uintptr_t>(address) % alignment == 0;
}

StateArray HomeOf(ShardedArray array, const Parameter& entry) {
  switch (array) {
    case ShardedArray::kFirstMoment:
      return entry.first_moment;
    case ShardedArray::kSecondMoment:
      return entry.second_moment;
    case ShardedArray::kMaster:
      return entry.master;
    case ShardedArray::kMask:
      return {entry.masked ? entry.mask : nullptr};
    case ShardedArray::kStepCount:
      return {entry.step_count};
  }
  return {};
}

void SetHome(const ShardedSlice& slice, Parameter& entry) {
  const StateArray home = {slice.data, slice.dtype,
                           slice.scale_count > 0 ? slice.scales : nullptr};
  switch (slice.array) {
    case ShardedArray::kFirstMoment:
      entry.first_moment = home;
      break;
    case ShardedArray::kSecondMoment:
      entry.second_moment = home;
      break;
    case ShardedArray::kMaster:
      entry.master = home;
      break;
    case ShardedArray::kMask:
      entry.mask = static_cast<uint8_t*>(slice.data);
      entry.masked = true;
      break;
    case ShardedArray::kStepCount:
      entry.step_count = static_cast<int64_t*>(slice.data);
  }
}

absl::Status NotPlanned(size_t index) {
  return absl::InvalidArgumentError(absl::StrFormat(
      "slice %d is missing, or is not the one that this rank keeps; give those "
      "of PlanSlices in their order, and leave out only masks",
      index));
}

}  // namespace

std::vector<ShardedSlice> PlanSlices(const Layout& layout,
                                     const ShardingOptions& options, int rank) {
  std::vector<ShardedSlice> slices;
  for (const ParameterLayout& of : layout.parameters) {
    for (const Fragment& fragment : of.fragments) {
      if (fragment.rank != rank) continue;
      const auto add = [&](ShardedArray array, DType dtype, uint64_t size,
                           uint64_t scale_count) {
        slices.push_back({fragment.parameter, array, fragment.start,
                          fragment.size, dtype, size, scale_count});
      };
      const uint64_t size = fragment.size;
      for (const auto array :
           {ShardedArray::kFirstMoment, ShardedArray::kSecondMoment,
            ShardedArray::kMaster}) {
        if (array == ShardedArray::kMaster && !of.master.has_value()) continue;
        const auto [dtype, scales] = FormOf(of, options, array, size);
        add(array, dtype, size, scales);
      }
      add(ShardedArray::kMask, DType::kUInt8, (size + 7) / 8, 0);
      add(ShardedArray::kStepCount, DType::kInt64, 1, 0);
    }
  }
  return slices;
}

std::vector<ShardedSlice> LocateSlices(std::span<const ShardedSlice> planned,
                                       std::span<const Parameter> entries) {
  std::vector<ShardedSlice> located;
  size_t fragment = 0;
  for (ShardedSlice slice : planned) {
    const StateArray home = HomeOf(slice.array, entries[fragment]);
    if (slice.array == ShardedArray::kStepCount) ++fragment;
    if (home.data == nullptr) continue;
    slice.data = home.data;
    slice.scales = home.scales;
    located.push_back(slice);
  }
  return located;
}

absl::Status PointAtSlices(std::span<const ShardedSlice> planned,
                           std::span<const ShardedSlice> given,
                           std::span<Parameter> entries) {
  size_t next = 0;
  size_t fragment = 0;
  for (const ShardedSlice& wanted : planned) {
    if (next == given.size()) return NotPlanned(next);
    const ShardedSlice& slice = given[next];
    if (wanted.array == ShardedArray::kMask && slice.array != wanted.array) {
      continue;
    }
    if (Form(slice) != Form(wanted)) return NotPlanned(next);
    if (!IsUsable(slice.data, DTypeSize(slice.dtype)) ||
        (slice.scale_count > 0 && !IsUsable(slice.scales, sizeof(float)))) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "the data or scales of slice %d are null, or not aligned for their "
          "dtype; give each slice its memory",
          next));
    }
    SetHome(slice, entries[fragment]);
    if (slice.array == ShardedArray::kStepCount) ++fragment;
    ++next;
  }
  return next == given.size() ? absl::OkStatus() : NotPlanned(next);
}

}  // namespace gpumemd::zero
