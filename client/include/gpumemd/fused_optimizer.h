#ifndef GPUMEMD_FUSED_OPTIMIZER_H_
#define GPUMEMD_FUSED_OPTIMIZER_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "gpumemd/device.h"
#include "gpumemd/tensor.h"

namespace gpumemd {

class Communicator;

// docs/optimizers.md gives each rule's formula. The values are the C ABI's.
enum class Rule : int32_t {
  kAdam = 0,      // Both moments.
  kSgd = 1,       // The first moment, unless beta1 is 0.
  kLamb = 2,      // Both moments.
  kNovoGrad = 3,  // The first moment and gradient_norm.
  kAdagrad = 4,   // The second moment.
  kMuon = 5,      // The first moment for a matrix. Other tensors get kAdam.
};

// Each of Muon's steps is X <- a X + (b X X' + c (X X')^2) X.
struct NewtonSchulz {
  double a = 3.4445;
  double b = -4.7750;
  double c = 2.0315;
  uint32_t steps = 5;  // Below 100.

  friend bool operator==(const NewtonSchulz&, const NewtonSchulz&) = default;
};

// What multiplies Muon's learning rate. The values are the C ABI's.
enum class MuonScaling : int32_t {
  kOriginal = 0,       // The root of rows / columns, but 1 at least.
  kMatchRmsAdamW = 1,  // A fifth of the root of the longer side.
  kSpectral = 2,       // The root of rows / columns.
};

// The hyperparameters of one group. A rule ignores those that it lacks.
struct GroupOptions {
  double learning_rate = 1e-3;
  double beta1 = 0.9;  // SGD's and Muon's momentum.
  double beta2 = 0.999;
  double epsilon = 1e-8;  // For Muon, the least norm to divide by.
  double weight_decay = 0;
  double dampening = 0;  // SGD.
  // True decays the weights directly, as AdamW does; false adds an L2 term to
  // the gradient.
  bool decoupled_decay = true;
  bool bias_correction = true;
  bool gradient_averaging = true;    // LAMB and NovoGrad.
  bool nesterov = false;             // SGD and Muon.
  bool always_adapt = false;         // LAMB: also where weight_decay is 0.
  bool max_norm = false;             // NovoGrad: the L-infinity norm, not L2.
  bool norm_starts_at_zero = false;  // NovoGrad: not at the first gradient's.
  // Optional, in device memory: read in place of learning_rate, also by each
  // replay of a CUDA graph.
  const float* device_learning_rate = nullptr;
  // The update writes each gradient back, times the step's gradient_factor and
  // over its loss_scale, but not clipped. A skipped step writes nothing.
  bool unscale_gradients = false;
  bool maximize = false;
  double learning_rate_decay = 0;  // Adagrad.
  NewtonSchulz newton_schulz;
  MuonScaling muon_scaling = MuonScaling::kOriginal;
};

// One value per element of a parameter. Compact state has one byte for each: a
// first moment is then kInt8, and a second moment kUInt8. Every rule but LAMB
// and Adagrad takes it. docs/optimizers.md describes how it is rounded.
struct StateArray {
  // The elements that share one of `scales`: in 16-bit state, and in compact.
  static constexpr uint64_t kScaleBlock = 128;
  static constexpr uint64_t kCompactGroup = 64;

  void* data = nullptr;
  DType dtype = DType::kFloat32;
  // Optional, for a 16-bit dtype: a value is its stored number times its
  // block's scale, a power of two that each step chooses anew. A compact
  // moment needs scales, whose bits only the library can read.
  float* scales = nullptr;

  // For a moment in host memory: to and from floats. Encoding what a compact
  // array decodes to changes none of its values.
  absl::Status Decode(uint64_t size, float* values) const;
  absl::Status Encode(uint64_t size, const float* values) const;
};

// What Parameter::master holds, if it is set.
enum class MasterKind : int32_t {
  // The weights, more precisely. An element whose weight is not its rounded
  // master was written from outside, and the weight wins.
  kFollowing = 0,
  // The same, but the weights are only written, which saves reading them.
  kLeading = 1,
  // The low 16 bits of float32 values whose high bits, rounded half away from
  // zero, are the bfloat16 weights. Its dtype is kInt16; or kInt8, for the
  // upper 8 of those bits, rounded at random.
  kRemainder = 2,
};

// A parameter that Muon orthogonalises. 0 rows mark any other.
struct MatrixLayout {
  uint32_t rows = 0;
  uint32_t columns = 0;
  bool column_major = false;
  // The rows are divided among MuonOptions::shards, in their order. Each has
  // rows / ranks of them, rounded up, until none is left.
  bool sharded = false;
};

// One tensor, or a range of one, and its state, in device memory that the
// caller keeps alive. All arrays have `size` elements in the same order, and
// need no alignment beyond their element's. State starts as zeros.
struct Parameter {
  DType dtype = DType::kFloat32;        // float32, float16 or bfloat16.
  std::optional<DType> gradient_dtype;  // By default the weight's.
  uint64_t size = 0;
  void* weight = nullptr;
  // Read by a step that is given no gradients of its own.
  void* gradient = nullptr;
  StateArray master;
  MasterKind master_kind = MasterKind::kFollowing;
  StateArray first_moment;
  StateArray second_moment;
  float* gradient_norm = nullptr;  // One value.
  int64_t* step_count = nullptr;
  // Room for one bit per element, lowest first, set where the weight is kept.
  // Needed only for pruning.
  uint8_t* mask = nullptr;
  // Whether `mask` is in force: dropped weights, masters and moments then stay
  // zero, and their gradients do not count toward the norm.
  bool masked = false;
  uint32_t group = 0;
  // How many ranks of StepInput::mesh hold this same range. Norms count it
  // once.
  uint32_t replicas = 1;
  // Optional, for Adam: the largest second moment so far, which makes it
  // AMSGrad. It has the dtype of the second moment, and no parameter may then
  // be compact.
  StateArray largest_moment;
  MatrixLayout matrix;
  // Compact state's random rounding depends on this, the element and the step
  // count alone. By default it is the parameter's index.
  std::optional<uint64_t> key;
};

// With ranks, each matrix is orthogonalised by one of them only. All must then
// have the same matrices in the same order, and make the same calls.
struct MuonOptions {
  // The ranks that hold the other rows of the sharded matrices.
  const Communicator* shards = nullptr;
  // The ranks that have the same weights and gradients as this one.
  const Communicator* replicas = nullptr;
  // The bytes for the matrices that are worked on at once. It is exceeded only
  // if one matrix needs more.
  uint64_t scratch_limit = uint64_t{512} << 20;
  // Create is collective, since it compares the ranks' matrices. Set this to
  // skip that for matrices that have been compared before, so that one rank
  // alone can replace its optimizer.
  bool ranks_agree = false;
};

struct StepInput {
  // Indexed by Parameter::group.
  std::span<const GroupOptions> groups;
  // One per parameter, where null skips it. Empty means Parameter::gradient.
  std::span<const void* const> gradients;
  // Multiplies every gradient; 1 / ranks turns a sum into a mean.
  double gradient_factor = 1;
  // Clips the norm of all gradients to this, and skips the step if that norm
  // is not finite. Infinity only checks; 0 does neither and saves a pass over
  // the gradients.
  double max_grad_norm = 0;
  // For sharded parameters: norms are summed over each of these in turn, so all
  // their ranks clip and skip alike. For LAMB and NovoGrad, parameter i must be
  // a shard of the same tensor on every rank.
  std::span<Communicator* const> mesh;

  // The rest is optional, and in device memory.
  const float* loss_scale = nullptr;  // Divides every gradient.
  const float* found_inf = nullptr;   // Nonzero skips the step.
  // The squared norm to clip by, where SquaredNorm has found it already.
  const double* squared_norm = nullptr;
  // Receives two values: the norm before clipping (NaN without max_grad_norm),
  // and 1 if the step was skipped, else 0.
  float* report = nullptr;
  // Set to 1 if the step is skipped, and otherwise left as it is.
  float* overflow = nullptr;
  // FusedOptimizer::scratch_bytes(), aligned to 64, for this step alone.
  // Without it the optimizer allocates its own once, and keeps it.
  void* scratch = nullptr;
};

// One update rule on any number of tensors, on a GPU or the host. It needs no
// daemon, changes a gradient only for `unscale_gradients`, and gives the same
// bits on every run. Not thread-safe; calls on different streams must be
// ordered by the caller.
class FusedOptimizer {
 public:
  struct Impl;

  static absl::StatusOr<FusedOptimizer> Create(
      Device device, Rule rule, std::span<const Parameter> parameters,
      Stream stream = nullptr, const MuonOptions& muon = {});

  // The device memory that a step needs for a while. Only Muon's needs any.
  uint64_t scratch_bytes() const;
  // The library that makes Muon's products. Empty if there are none.
  std::string product_library() const;

  // Queues one update. Waits for the GPU only when 8 steps ahead of it. A CUDA
  // graph may capture it, and must not outlive the optimizer.
  absl::Status Step(const StepInput& input, Stream stream = nullptr);

  // Queues the norm's pass alone: `*result`, on the device, becomes the sum of
  // the squares of the unscaled gradients, over the mesh.
  absl::Status SquaredNorm(const StepInput& input, double* result,
                           Stream stream = nullptr);

  // Copies `mask`, on the device, to Parameter::mask, puts it in force, and
  // zeroes what it drops. Null makes the parameter dense again.
  absl::Status SetMask(size_t parameter, const uint8_t* mask,
                       Stream stream = nullptr);

  // As given to Create, but with `masked` as SetMask has left it.
  std::span<const Parameter> parameters() const;

  // For the library's own use.
  explicit FusedOptimizer(std::shared_ptr<Impl> impl);
  Impl& impl() const { return *impl_; }

 private:
  std::shared_ptr<Impl> impl_;
};

}  // namespace gpumemd

#endif  // GPUMEMD_FUSED_OPTIMIZER_H_
