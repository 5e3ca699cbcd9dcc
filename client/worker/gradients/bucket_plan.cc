#include "client/worker/gradients/bucket_plan.h"

#include <algorithm>
#include <map>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/worker/gradients/pack.h"
#include "platform/status_macros.h"
#include "platform/text.h"

namespace gpumemd {
namespace {

// A cache line of the GPU's, so that no two blocks write to one.
constexpr uint64_t kAlignment = 128;
constexpr uint64_t kMaxElements = uint64_t{1} << 48;

uint64_t RoundUp(uint64_t value, uint64_t step) {
  return (value + step - 1) / step * step;
}

absl::Status CheckFloat(const std::string& what, DType dtype) {
  if (PackTypeOf(dtype)) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(what, " is ", std::string(DTypeName(dtype)),
                   "; use float16, bfloat16, float32 or float64"));
}

Averaging AveragingOf(DType gradient, DType wire) {
  if (gradient == DType::kFloat16) {
    return wire == gradient ? Averaging::kExchange : Averaging::kSumFirst;
  }
  return wire == DType::kFloat64 && gradient != wire ? Averaging::kSumFirst
                                                     : Averaging::kScaleFirst;
}

}  // namespace

absl::StatusOr<BucketPlan> BucketPlan::Make(int ranks,
                                            std::span<const GradientSpec> specs,
                                            const AveragerOptions& options) {
  if (ranks < 1) return absl::InvalidArgumentError("a group needs a rank");
  if (options.wire) {
    RETURN_IF_ERROR(CheckFloat("the wire's dtype", *options.wire));
  }
  BucketPlan plan;
  plan.places.resize(specs.size());
  std::map<std::pair<DType, Averaging>, size_t> open;
  uint64_t elements = 0;
  for (size_t index = specs.size(); index-- > 0;) {
    const GradientSpec& spec = specs[index];
    const std::string what = "the gradient of " + Quote(spec.name);
    RETURN_IF_ERROR(CheckFloat(what, spec.dtype));
    if (spec.count > kMaxElements - elements) {
      return absl::InvalidArgumentError(what + " cannot fit; check its count");
    }
    elements += spec.count;
    const DType wire = options.wire.value_or(spec.dtype);
    const std::pair kind = {wire, AveragingOf(spec.dtype, wire)};
    const auto [found, fresh] = open.try_emplace(kind, plan.buckets.size());
    if (fresh) plan.buckets.push_back({kind.first, kind.second});
    Bucket& bucket = plan.buckets[found->second];
    const uint64_t element = DTypeSize(wire);
    bucket.members.push_back(index);
    plan.places[index].offset = bucket.count * element;
    bucket.count += RoundUp(spec.count, kAlignment / element);
    if (bucket.count * element >= options.bucket_bytes) open.erase(found);
  }
  // By when backward will have filled them.
  std::ranges::sort(plan.buckets, std::greater(),
                    [](const Bucket& bucket) { return bucket.members.back(); });

  const auto reserve = [&plan](uint64_t bytes) {
    return std::exchange(plan.bytes, plan.bytes + RoundUp(bytes, kAlignment));
  };
  uint64_t exchange_bytes = 0;
  for (size_t number = 0; number < plan.buckets.size(); ++number) {
    Bucket& bucket = plan.buckets[number];
    if (bucket.averaging == Averaging::kExchange && ranks > 1) {
      bucket.count = RoundUp(bucket.count, uint64_t{8} * ranks);
      exchange_bytes = std::max(exchange_bytes, 2 * bucket.count);
    }
    bucket.offset = reserve(bucket.count * DTypeSize(bucket.wire));
    for (const size_t member : bucket.members) {
      plan.places[member] = {number,
                             bucket.offset + plan.places[member].offset};
    }
  }
  plan.exchange_offset = reserve(exchange_bytes);
  plan.bytes = std::max(plan.bytes, kAlignment);
  return plan;
}

}  // namespace gpumemd
