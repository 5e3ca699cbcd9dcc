#ifndef GPUMEMD_DISTRIBUTED_FUSED_ADAM_H_
#define GPUMEMD_DISTRIBUTED_FUSED_ADAM_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "gpumemd/communicator.h"
#include "gpumemd/device.h"
#include "gpumemd/fused_optimizer.h"
#include "gpumemd/tensor.h"

namespace gpumemd {

// A dense tensor that every rank holds whole, with the same values. Each dtype
// is float32, float16 or bfloat16.
struct ShardedParameter {
  DType dtype = DType::kFloat32;
  uint64_t size = 0;
  void* weight = nullptr;
  uint32_t group = 0;
  std::optional<DType> gradient_dtype;  // By default the weight's.
  // kInt8 asks for compact state; see StateArray. A bfloat16 weight's master is
  // then a remainder of 8 bits, and any other is float32.
  DType state_dtype = DType::kFloat32;
  DType gradient_sync_dtype = DType::kFloat32;
  // float32 sends the weights as they are; another dtype rounds them.
  DType parameter_sync_dtype = DType::kFloat32;
  // Shares no bucket with the parameters before it.
  bool starts_bucket = false;
};

// What is kept of weights that are less precise than their state. The values
// are the C ABI's.
enum class ShardedMasters : int32_t {
  kNone = 0,
  kCopy = 1,  // A master in the state's dtype.
  kRemainders =
      2,  // For bfloat16 with float32 state, the low bits; else kCopy.
};

// All the device memory of one rank but some tables. The values are the ABI's.
enum class ShardedBuffer : int32_t {
  kState = 0,  // Moments, masters, scales and step counts.
  kMasks = 1,
  kWeights = 2,   // With contiguous_parameters. Collectives use it.
  kExchange = 3,  // Gradients and staging. Collectives use it.
};

// The arrays that hold a parameter's state. The values are the C ABI's.
enum class ShardedArray : int32_t {
  kFirstMoment = 0,
  kSecondMoment = 1,
  kMaster = 2,     // Its dtype is an integer where it holds remainders.
  kMask = 3,       // One bit for each element, lowest first.
  kStepCount = 4,  // One int64.
};

// One array of the state that this rank keeps for one range of a parameter. A
// rank may hold several ranges of a parameter, or none.
struct ShardedSlice {
  uint64_t parameter = 0;
  ShardedArray array = ShardedArray::kFirstMoment;
  // The range, in elements of the parameter. It starts at a multiple of 8.
  uint64_t start = 0;
  uint64_t count = 0;
  DType dtype = DType::kFloat32;
  uint64_t size = 0;         // How many values of `dtype` are at `data`.
  uint64_t scale_count = 0;  // How many are at `scales`; see StateArray.
  void* data = nullptr;
  float* scales = nullptr;
};

struct ShardingOptions {
  // The ranks that hold the same shard as this one.
  std::optional<Communicator> replicas;
  bool average_gradients = true;  // Otherwise they are summed.
  uint64_t bucket_bytes = 100 << 20;
  // The buckets that may be on their way at once, each in a staging buffer.
  int pipeline_size = 2;
  // In place of staging, a buffer with room for every gradient.
  bool contiguous_gradients = false;
  // Moves the weights into one buffer, where they are gathered with no copy.
  bool contiguous_parameters = false;
  // Step leaves the gathering under way; see WaitForParameter.
  bool overlap_parameter_sync = false;
  ShardedMasters masters = ShardedMasters::kCopy;
  bool scaled_states = false;  // For 16-bit state; see StateArray::scales.
  // Optional. Called by Create, once at most for each buffer, for memory that
  // is aligned to 64 bytes and outlives the optimizer: registered memory, say.
  // kWeights and kExchange have the same size on all ranks.
  std::function<absl::StatusOr<void*>(ShardedBuffer, uint64_t bytes)> allocate;
  // Optional: the state to go on from, used where it lies, as by MoveSlices.
  // Create then allocates no kState, and leaves the masters as they are.
  std::optional<std::vector<ShardedSlice>> slices;
};

struct LocalGradient {
  uint64_t parameter = 0;
  const void* data = nullptr;
};

// One parameter's whole state, in host memory, whatever the sharding.
struct UnshardedState {
  float* first_moment = nullptr;
  float* second_moment = nullptr;
  float* master = nullptr;  // Optional. The weights, where there is no master.
  int64_t step_count = 0;
};

// Adam with its state and gradients divided among the ranks (ZeRO-2). Gradients
// are reduce-scattered in buckets on a side stream, each rank updates its
// shard, and the weights are gathered again. All ranks must make the same
// calls, but may differ in which gradients they give. Not thread-safe.
class DistributedFusedAdam {
 public:
  struct Place {
    void* weight;
    // With contiguous_gradients, else null. See ShareGradient.
    void* gradient;
    // The gradient is read once reduced_buckets() exceeds this.
    uint32_t last_bucket;
    bool has_master;
  };

  // Buckets follow the order of `parameters`, which should be that in which
  // backward makes their gradients.
  static absl::StatusOr<DistributedFusedAdam> Create(
      Communicator shards, std::span<const ShardedParameter> parameters,
      ShardingOptions options, Stream stream = nullptr);
  // The slices that Create would give this rank, with null addresses, and with
  // a mask for every range. Makes no call to other ranks.
  static absl::StatusOr<std::vector<ShardedSlice>> PlanSlices(
      const Communicator& shards, std::span<const ShardedParameter> parameters,
      const ShardingOptions& options);
  DistributedFusedAdam(DistributedFusedAdam&&) noexcept;
  DistributedFusedAdam& operator=(DistributedFusedAdam&&) noexcept;
  ~DistributedFusedAdam();

  std::span<const Place> places() const;
  uint64_t bytes(ShardedBuffer buffer) const;

  // Opens a round of reduction, or adds to the open one, which takes each
  // parameter once. Buckets start in order, as they fill. A gradient must stay
  // until it is read; a lone rank without contiguous_gradients copies none, and
  // reads the latest of each parameter in Step.
  absl::Status AddGradients(std::span<const LocalGradient> gradients,
                            Stream stream = nullptr);
  // Of the open round.
  uint32_t reduced_buckets() const;
  // Ends the round, with zeros for what is missing, and adds it to the earlier
  // ones. Does nothing if all gradients since the last Step are reduced.
  absl::Status FinishGradients(Stream stream = nullptr);
  absl::Status ZeroGradients(Stream stream = nullptr);

  // With contiguous_gradients: adds to the buffer, for the next round.
  absl::Status AccumulateGradients(std::span<const LocalGradient> gradients,
                                   Stream stream = nullptr);
  // With contiguous_gradients: from now on the caller may add to the
  // parameter's Place::gradient, so it counts as having one. A round clears it.
  absl::Status ShareGradient(size_t parameter);

  // As FusedOptimizer's, after FinishGradients, over all ranks; they ignore
  // input.gradients and input.mesh. `only` has a nonzero byte for each
  // parameter that counts, or is empty.
  absl::Status SquaredNorm(const StepInput& input,
                           std::span<const uint8_t> only, double* result,
                           Stream stream = nullptr);
  // Uses up the gradients, and skips a parameter for which no rank gave one. A
  // rank that lacks some gradient waits for its GPU to learn which those are.
  absl::Status Step(const StepInput& input, Stream stream = nullptr);

  // With overlap_parameter_sync, work on `stream` may use a weight after a Step
  // only once it has waited for it. The last parameter arrives first.
  absl::Status WaitForParameter(size_t parameter, Stream stream = nullptr);
  absl::Status WaitForParameters(Stream stream = nullptr);

  // As FusedOptimizer::SetMask. Every rank gives the whole masks.
  struct Mask {
    uint64_t parameter = 0;
    const uint8_t* bits = nullptr;
  };
  absl::Status SetMasks(std::span<const Mask> masks, Stream stream = nullptr);

  // Call it after writing to a weight whose state has 16 bits, or that is
  // rounded to be sent: its master takes each value that differs by more than
  // rounding. It waits for the stream. Other masters follow by themselves.
  absl::Status FollowWeights(size_t parameter, Stream stream = nullptr);

  // Fills `state` on every rank, and waits for the stream. A rank that wants
  // the step count alone leaves the arrays null.
  absl::Status ReadState(size_t parameter, UnshardedState& state,
                         Stream stream = nullptr);
  // Keeps this rank's part; no communication. With remainders, the weights are
  // half of the master, and are set too.
  absl::Status WriteState(size_t parameter, const UnshardedState& state,
                          Stream stream = nullptr);

  // All the state that this rank keeps, in the order of PlanSlices. A mask is
  // listed only while it is in force. These and the weights are all that the
  // next step needs. Call WaitForParameters before you copy the weights.
  std::vector<ShardedSlice> slices() const;
  // Uses other memory from now on, which the caller has filled and keeps alive.
  // `slices` are those of PlanSlices, without the masks that are not to be in
  // force. `weights` has an address for each parameter, or is empty if they
  // stay where they are.
  //
  // kState and kWeights are no longer used once nothing lies in them, and are
  // freed unless they came from `allocate`. Weights that have left kWeights are
  // gathered as without contiguous_parameters, with the same results. The
  // memory of a mask is used only until SetMasks lifts that mask. After either
  // change, a CUDA graph that holds a step must be captured again.
  //
  // Waits for the stream, and makes no call to other ranks. A failure changes
  // nothing.
  absl::Status MoveSlices(std::span<const ShardedSlice> slices,
                          std::span<void* const> weights,
                          Stream stream = nullptr);
  // Sends each rank's ranges of the weights to all ranks, as a Step does.
  absl::Status GatherWeights(Stream stream = nullptr);

 private:
  struct Impl;
  explicit DistributedFusedAdam(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace gpumemd

#endif  // GPUMEMD_DISTRIBUTED_FUSED_ADAM_H_
