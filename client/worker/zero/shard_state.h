#ifndef GPUMEMD_CLIENT_WORKER_ZERO_SHARD_STATE_H_
#define GPUMEMD_CLIENT_WORKER_ZERO_SHARD_STATE_H_

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "client/worker/zero/rank.h"

namespace gpumemd::zero {

// The state of this rank's fragments, and its way to and from whole tensors.
class ShardState {
 public:
  explicit ShardState(Rank& rank);

  uint64_t state_bytes() const { return state_bytes_; }
  uint64_t mask_bytes() const { return mask_bytes_; }
  // In order of parameter.
  std::span<const Fragment> fragments() const { return fragments_; }

  // Takes buffers of zeros, and starts the masters.
  absl::Status Bind(char* state, char* masks, Stream stream);
  // After Bind: the entry of one of fragments(), but for its gradient.
  Parameter Entry(size_t index) const;
  // The index in fragments() of the first of this parameter or a later one.
  size_t FirstOf(size_t parameter) const { return first_held_[parameter]; }

  absl::Status FollowWeights(size_t parameter, Stream stream);
  absl::Status Read(size_t parameter, UnshardedState& state, Stream stream);
  absl::Status Write(size_t parameter, const UnshardedState& state,
                     Stream stream);

 private:
  absl::Status ReadWeights(const Fragment& fragment, float* values,
                           Stream stream);

  Rank& rank_;
  std::vector<Fragment> fragments_;
  std::vector<size_t> first_held_;
  std::vector<uint64_t> record_offsets_;
  std::vector<uint64_t> mask_offsets_;
  uint64_t state_bytes_ = 0;
  uint64_t mask_bytes_ = 0;
  char* state_ = nullptr;
  char* masks_ = nullptr;
  Scratch received_;  // Another rank's record.
  uint64_t received_bytes_ = 0;
};

}  // namespace gpumemd::zero

#endif  // GPUMEMD_CLIENT_WORKER_ZERO_SHARD_STATE_H_
