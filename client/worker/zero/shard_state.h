#ifndef GPUMEMD_CLIENT_WORKER_ZERO_SHARD_STATE_H_
#define GPUMEMD_CLIENT_WORKER_ZERO_SHARD_STATE_H_

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "client/worker/zero/rank.h"

namespace gpumemd::zero {

// Where a part of a fragment's record lies on the device.
struct Piece {
  void* home;
  uint64_t offset;
  uint64_t bytes;
};

// The state of this rank's fragments, and its way to and from whole tensors.
class ShardState {
 public:
  explicit ShardState(Rank& rank);

  uint64_t state_bytes() const { return state_bytes_; }
  uint64_t mask_bytes() const { return mask_bytes_; }
  // In order of parameter.
  std::span<const Fragment> fragments() const { return fragments_; }

  // Takes buffers of zeros, or the parameters of a run, one for each fragment.
  void Bind(char* state, char* masks);
  void Bind(std::span<const Parameter> durable);
  // After Bind, for state that is new.
  absl::Status StartMasters(Stream stream);
  // Takes buffers of zeros in place of a run's, and copies the state to them.
  absl::Status MoveTo(char* state, char* masks, Stream stream);
  // After Bind: the entry of one of fragments(), but for its gradient.
  Parameter Entry(size_t index) const;
  // The index in fragments() of the first of this parameter or a later one.
  size_t FirstOf(size_t parameter) const { return first_held_[parameter]; }

  absl::Status FollowWeights(size_t parameter, Stream stream);
  absl::Status Read(size_t parameter, UnshardedState& state, Stream stream);
  absl::Status Write(size_t parameter, const UnshardedState& state,
                     Stream stream);

 private:
  std::vector<Piece> PiecesOf(size_t index) const;
  absl::Status Store(size_t index, std::string_view record, Stream stream);
  // Copies a durable fragment's arrays into a record on the device.
  absl::Status Assemble(size_t index, char* record, Stream stream);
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
  std::vector<Parameter> durable_;  // Used in place of those two.
  Scratch received_;                // Another rank's record.
  uint64_t received_bytes_ = 0;
};

}  // namespace gpumemd::zero

#endif  // GPUMEMD_CLIENT_WORKER_ZERO_SHARD_STATE_H_
