#include "client/worker/zero/layout.h"

#include <algorithm>
#include <limits>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "platform/status_macros.h"

namespace gpumemd::zero {
namespace {

constexpr uint64_t kMostElements = uint64_t{1} << 48;
constexpr uint64_t kMostBuckets = 1 << 20;

uint64_t RoundUp(uint64_t value, uint64_t step) {
  return (value + step - 1) / step * step;
}

// Whole cache lines where that pads by under 1.6%, and otherwise 16 bytes.
uint64_t AlignmentFor(uint64_t elements) { return elements >= 4096 ? 64 : 8; }

// 0 for a dtype that cannot be used.
int SignificantBits(DType dtype) {
  if (dtype == DType::kFloat32) return 24;
  if (dtype == DType::kFloat16) return 11;
  return dtype == DType::kBFloat16 ? 8 : 0;
}

bool IsCompact(const ShardedParameter& parameter) {
  return parameter.state_dtype == DType::kInt8;
}

// The dtype of a master that is a copy. Compact state has none of its own.
DType CopyType(const ShardedParameter& parameter) {
  return IsCompact(parameter) ? DType::kFloat32 : parameter.state_dtype;
}

absl::Status Check(const ShardedParameter& parameter, size_t index,
                   const ShardingOptions& options, const WireTypes& types) {
  const auto refuse = [&](const std::string& why) {
    return absl::InvalidArgumentError(
        absl::StrCat("parameter ", index, " ", why));
  };
  for (const DType dtype :
       {parameter.dtype, parameter.gradient_dtype.value_or(parameter.dtype),
        CopyType(parameter), parameter.gradient_sync_dtype,
        parameter.parameter_sync_dtype}) {
    if (SignificantBits(dtype) > 0) continue;
    return refuse(absl::StrCat("has the dtype ", std::string(DTypeName(dtype)),
                               "; use float32, float16 or bfloat16"));
  }
  if (parameter.size > kMostElements) return refuse("has over 2^48 elements");
  if (parameter.size > 0 && parameter.weight == nullptr) {
    return refuse("has a null weight");
  }
  if (options.contiguous_parameters && types.parameter != types.weight) {
    return refuse(
        "is gathered in place, so it cannot be sent in another dtype; change "
        "the parameter sync dtype, or use no contiguous parameter buffer");
  }
  return absl::OkStatus();
}

WireTypes TypesOf(const ShardedParameter& parameter, int shards) {
  const bool as_is =
      shards == 1 || parameter.parameter_sync_dtype == DType::kFloat32;
  return {parameter.dtype, parameter.gradient_sync_dtype,
          as_is ? parameter.dtype : parameter.parameter_sync_dtype};
}

ParameterLayout ChooseMaster(const ShardedParameter& parameter,
                             const WireTypes& types, ShardedMasters masters) {
  const DType state = CopyType(parameter);
  ParameterLayout layout = {.parameter = parameter, .master_dtype = state};
  const int kept =
      std::min(SignificantBits(types.weight), SignificantBits(types.parameter));
  layout.weight_bits = kept;
  const bool needs_master =
      IsCompact(parameter) && types.weight == DType::kBFloat16;
  if ((masters == ShardedMasters::kNone && !needs_master) ||
      SignificantBits(state) <= kept) {
    return layout;
  }
  if (types.parameter != types.weight || state != DType::kFloat32) {
    // The weights are rounded twice, so the step cannot tell outside writes.
    layout.master = MasterKind::kLeading;
  } else if ((masters == ShardedMasters::kRemainders || IsCompact(parameter)) &&
             types.weight == DType::kBFloat16) {
    layout.master = MasterKind::kRemainder;
    layout.master_dtype = IsCompact(parameter) ? DType::kInt8 : DType::kInt16;
  } else {
    layout.master = MasterKind::kFollowing;
  }
  return layout;
}

// Parameters of the same types, end to end, before they are cut into buckets.
struct Section {
  WireTypes types;
  uint64_t size = 0;
  std::vector<std::pair<uint32_t, uint64_t>> members;  // With their positions.
};

std::vector<Section> LineUp(std::span<const ShardedParameter> parameters,
                            int shards) {
  std::vector<Section> sections;
  std::ptrdiff_t first_open = 0;
  for (uint32_t i = 0; i < parameters.size(); ++i) {
    if (parameters[i].starts_bucket) first_open = std::ssize(sections);
    if (parameters[i].size == 0) continue;
    const WireTypes types = TypesOf(parameters[i], shards);
    auto section =
        std::find_if(sections.begin() + first_open, sections.end(),
                     [&](const Section& open) { return open.types == types; });
    if (section == sections.end()) section = sections.insert(section, {types});
    const uint64_t at =
        RoundUp(section->size, AlignmentFor(parameters[i].size));
    section->members.emplace_back(i, at);
    section->size = at + parameters[i].size;
  }
  return sections;
}

absl::Status Cut(const Section& section, const ShardingOptions& options,
                 int shards, Layout& layout) {
  const uint64_t weight_size = DTypeSize(section.types.weight);
  const uint64_t gradient_size = DTypeSize(section.types.gradient);
  uint64_t full_shard = layout.alone
                            ? std::numeric_limits<int64_t>::max()
                            : options.bucket_bytes / gradient_size / shards;
  full_shard =
      std::max<uint64_t>(8, full_shard - full_shard % AlignmentFor(full_shard));
  const uint64_t full = full_shard * shards;
  if (section.size / full > kMostBuckets) {
    return absl::InvalidArgumentError(
        "the parameters would fill over a million buckets; make them larger");
  }

  const size_t first = layout.buckets.size();
  layout.weights_bytes = RoundUp(layout.weights_bytes, 256);
  layout.gradients_bytes = RoundUp(layout.gradients_bytes, 256);
  for (uint64_t at = 0; at < section.size; at += full) {
    const uint64_t even = (section.size - at + shards - 1) / shards;
    const uint64_t shard =
        std::min(full_shard, RoundUp(even, AlignmentFor(even)));
    layout.buckets.push_back({.types = section.types,
                              .shard_size = shard,
                              .weights_offset = layout.weights_bytes,
                              .gradients_offset = layout.gradients_bytes});
    layout.weights_bytes += shard * shards * weight_size;
    layout.gradients_bytes += shard * shards * gradient_size;
  }
  for (const auto& [parameter, position] : section.members) {
    const uint64_t size = layout.parameters[parameter].parameter.size;
    for (uint64_t start = 0; start < size;) {
      Bucket& bucket = layout.buckets[first + (position + start) / full];
      const uint64_t in_bucket = (position + start) % full;
      const uint64_t room = bucket.shard_size - in_bucket % bucket.shard_size;
      bucket.fragments.push_back(
          {.parameter = parameter,
           .rank = static_cast<int>(in_bucket / bucket.shard_size),
           .start = start,
           .size = std::min(size - start, room),
           .in_bucket = in_bucket});
      start += room;
    }
  }
  return absl::OkStatus();
}

void PlaceBuffers(const ShardingOptions& options, int shards, Layout& layout) {
  if (!options.contiguous_parameters) layout.weights_bytes = 0;
  if (!options.contiguous_gradients) layout.gradients_bytes = 0;
  layout.exchange_bytes = layout.gradients_bytes;
  if (layout.alone) return;
  for (Bucket& bucket : layout.buckets) {
    const uint64_t reduced =
        bucket.shard_size * DTypeSize(bucket.types.gradient);
    bucket.shard_offset = Append(reduced, &layout.exchange_bytes);
    if (!options.contiguous_gradients) {
      layout.slot_bytes = std::max(layout.slot_bytes, reduced * shards);
    }
    if (!options.contiguous_parameters && shards > 1) {
      layout.slot_bytes =
          std::max(layout.slot_bytes, bucket.shard_size * shards *
                                          DTypeSize(bucket.types.parameter));
    }
  }
  layout.slot_bytes = RoundUp(layout.slot_bytes, 256);
  layout.slots = options.contiguous_gradients
                     ? 1
                     : static_cast<int>(std::min<size_t>(
                           options.pipeline_size, layout.buckets.size()));
  layout.staging_offset =
      Append(layout.slots * layout.slot_bytes, &layout.exchange_bytes);
}

}  // namespace

ArrayForm FormOf(const ParameterLayout& of, const ShardingOptions& options,
                 ShardedArray array, uint64_t size) {
  const auto scales = [size](uint64_t each) {
    return (size + each - 1) / each;
  };
  const bool is_master = array == ShardedArray::kMaster;
  if (IsCompact(of.parameter) && !is_master) {
    return {array == ShardedArray::kFirstMoment ? DType::kInt8 : DType::kUInt8,
            scales(StateArray::kCompactGroup)};
  }
  const bool scaled =
      options.scaled_states && CopyType(of.parameter) != DType::kFloat32;
  return {is_master ? of.master_dtype : of.parameter.state_dtype,
          scaled ? scales(StateArray::kScaleBlock) : 0};
}

uint64_t Append(uint64_t size, uint64_t* bytes) {
  const uint64_t offset = RoundUp(*bytes, size >= 8192 ? 128 : 16);
  *bytes = offset + size;
  return offset;
}

absl::StatusOr<Layout> PlanLayout(std::span<const ShardedParameter> parameters,
                                  const ShardingOptions& options, int shards) {
  if (options.pipeline_size < 1 || options.bucket_bytes == 0) {
    return absl::InvalidArgumentError(
        "the pipeline size and the bucket size must be above 0");
  }
  if (options.masters < ShardedMasters::kNone ||
      options.masters > ShardedMasters::kRemainders) {
    return absl::InvalidArgumentError("masters is no ShardedMasters");
  }
  Layout layout = {.alone = shards == 1 && (!options.replicas.has_value() ||
                                            options.replicas->size() == 1)};
  for (size_t i = 0; i < parameters.size(); ++i) {
    const WireTypes types = TypesOf(parameters[i], shards);
    RETURN_IF_ERROR(Check(parameters[i], i, options, types));
    layout.reduces_to_mean |=
        options.average_gradients && types.gradient == DType::kFloat16;
    layout.parameters.push_back(
        ChooseMaster(parameters[i], types, options.masters));
  }
  for (const Section& section : LineUp(parameters, shards)) {
    RETURN_IF_ERROR(Cut(section, options, shards, layout));
  }
  // A small bucket may hold nothing but a gap. The rest go as they fill.
  std::erase_if(layout.buckets,
                [](const Bucket& bucket) { return bucket.fragments.empty(); });
  std::ranges::stable_sort(layout.buckets, {}, [](const Bucket& bucket) {
    return bucket.fragments.back().parameter;
  });
  for (uint32_t i = 0; i < layout.buckets.size(); ++i) {
    for (Fragment& fragment : layout.buckets[i].fragments) {
      fragment.bucket = i;
      layout.parameters[fragment.parameter].fragments.push_back(fragment);
    }
  }
  PlaceBuffers(options, shards, layout);
  return layout;
}

}  // namespace gpumemd::zero
