// Which rank holds what, and where. It is the same on all ranks, and does no
// I/O. Sizes and positions are in elements, and offsets in bytes.

#ifndef GPUMEMD_CLIENT_WORKER_ZERO_LAYOUT_H_
#define GPUMEMD_CLIENT_WORKER_ZERO_LAYOUT_H_

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "gpumemd/distributed_fused_adam.h"

namespace gpumemd::zero {

// The parameters of a bucket agree in these.
struct WireTypes {
  DType weight;
  DType gradient;
  DType parameter;

  friend bool operator==(const WireTypes&, const WireTypes&) = default;
};

// The part of a parameter in one rank's shard of one bucket. It starts at a
// multiple of 8, so that it has whole bytes of a mask.
struct Fragment {
  uint32_t parameter;
  uint32_t bucket;
  int rank;
  uint64_t start;
  uint64_t size;
  uint64_t in_bucket;
};

struct Bucket {
  WireTypes types;
  uint64_t shard_size;
  std::vector<Fragment> fragments;
  uint64_t weights_offset;    // In kWeights.
  uint64_t gradients_offset;  // In kExchange, with contiguous gradients.
  uint64_t shard_offset;      // In kExchange: the reduced gradients.
};

struct ParameterLayout {
  ShardedParameter parameter;
  std::vector<Fragment> fragments;  // In order of start, and of bucket.
  std::optional<MasterKind> master;
  DType master_dtype;
  int weight_bits;  // The significant ones that survive the gathering.
};

struct Layout {
  std::vector<ParameterLayout> parameters;
  std::vector<Bucket> buckets;  // In the order of their reduction.
  bool alone;                   // Nothing is sent, and no parameter is divided.
  // Whether the reduction takes the mean, since a float16 sum could overflow.
  // Otherwise the step does, which leaves NCCL its fastest paths.
  bool reduces_to_mean = false;
  uint64_t weights_bytes = 0;
  uint64_t gradients_bytes = 0;  // The contiguous ones, at kExchange's start.
  uint64_t staging_offset = 0;
  uint64_t slot_bytes = 0;
  int slots = 0;
  uint64_t exchange_bytes = 0;
};

absl::StatusOr<Layout> PlanLayout(std::span<const ShardedParameter> parameters,
                                  const ShardingOptions& options, int shards);

// The dtype in which the update reads a fragment's gradient.
inline DType ReducedType(const Layout& layout, const ShardingOptions& options,
                         const Fragment& fragment) {
  const ShardedParameter& of = layout.parameters[fragment.parameter].parameter;
  return layout.alone && !options.contiguous_gradients
             ? of.gradient_dtype.value_or(of.dtype)
             : layout.buckets[fragment.bucket].types.gradient;
}

// How a range of `size` elements keeps its moments or its master.
struct ArrayForm {
  DType dtype;
  uint64_t scale_count;
};
ArrayForm FormOf(const ParameterLayout& of, const ShardingOptions& options,
                 ShardedArray array, uint64_t size);

// Places an array at the end of a buffer of `*bytes`, and returns its offset.
uint64_t Append(uint64_t size, uint64_t* bytes);

inline void* Element(void* array, DType dtype, uint64_t index) {
  return static_cast<char*>(array) + index * DTypeSize(dtype);
}
inline const void* Element(const void* array, DType dtype, uint64_t index) {
  return static_cast<const char*>(array) + index * DTypeSize(dtype);
}

}  // namespace gpumemd::zero

#endif  // GPUMEMD_CLIENT_WORKER_ZERO_LAYOUT_H_
