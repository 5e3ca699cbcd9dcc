#ifndef GPUMEMD_CLIENT_WORKER_GRADIENTS_BUCKET_PLAN_H_
#define GPUMEMD_CLIENT_WORKER_GRADIENTS_BUCKET_PLAN_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "gpumemd/gradient_averager.h"

namespace gpumemd {

// How a bucket gets its mean without leaving the wire's range.
enum class Averaging {
  // The wire's range is far wider than the gradients': sum, then divide.
  kSumFirst,
  // Divide by the next power of two, which is exact for all but subnormal
  // results; sum; then make up the difference.
  kScaleFirst,
  // float16 has too little range for either. Each rank gets every rank's copy
  // of one share, averages those in float32, and the shares are gathered.
  kExchange,
};

// Where everything lies in the averager's memory. Offsets are in bytes.
struct BucketPlan {
  struct Bucket {
    DType wire;
    Averaging averaging;
    uint64_t offset = 0;
    uint64_t count = 0;  // With padding.
    std::vector<size_t> members;
  };
  struct Place {
    size_t bucket = 0;
    uint64_t offset = 0;
  };

  static absl::StatusOr<BucketPlan> Make(int ranks,
                                         std::span<const GradientSpec> specs,
                                         const AveragerOptions& options);

  std::vector<Bucket> buckets;   // In the order of their reduction.
  std::vector<Place> places;     // One for each gradient.
  uint64_t exchange_offset = 0;  // Room for the largest kExchange bucket.
  uint64_t bytes = 0;
};

}  // namespace gpumemd

#endif  // GPUMEMD_CLIENT_WORKER_GRADIENTS_BUCKET_PLAN_H_
