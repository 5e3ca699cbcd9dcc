#ifndef GPUMEMD_FUSED_ADAM_H_
#define GPUMEMD_FUSED_ADAM_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "gpumemd/device.h"
#include "gpumemd/tensor.h"

namespace gpumemd {

// The hyperparameters of one group of parameters.
struct AdamOptions {
  double learning_rate = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 0;
  // True decays the weights directly (AdamW); false adds an L2 term to the
  // gradient.
  bool adam_w_mode = true;
  bool bias_correction = true;
};

// One tensor and its state, in device memory that the caller keeps alive. All
// arrays have `size` elements in the same order, and need no alignment beyond
// their element's. State starts as zeros.
struct Parameter {
  DType dtype = DType::kFloat32;  // Of weight and gradient: 32 or 16 bits.
  uint64_t size = 0;
  void* weight = nullptr;
  // Read by a step that is given no gradients of its own.
  void* gradient = nullptr;
  float* exp_avg = nullptr;
  float* exp_avg_sq = nullptr;
  int64_t* step_count = nullptr;
  // Room for one bit per element, lowest first, set where the weight is kept.
  // Needed only for pruning.
  uint8_t* mask = nullptr;
  // Whether `mask` is in force: dropped weights and moments then stay zero,
  // and their gradients do not count toward the norm.
  bool masked = false;
  uint32_t group = 0;
};

struct StepInput {
  // Indexed by Parameter::group.
  std::span<const AdamOptions> groups;
  // One per parameter, where null skips it. Empty means Parameter::gradient.
  std::span<const void* const> gradients;
  // Multiplies every gradient; 1 / ranks turns a sum into a mean.
  double gradient_factor = 1;
  // Clips the norm of all gradients to this, and skips the step if that norm
  // is not finite. 0 does neither and saves a pass over the gradients.
  double max_grad_norm = 0;

  // The rest is optional, and in device memory.
  const float* loss_scale = nullptr;  // Divides every gradient.
  const float* found_inf = nullptr;   // Nonzero skips the step.
  // Receives two values: the norm before clipping (NaN without max_grad_norm),
  // and 1 if the step was skipped, else 0.
  float* report = nullptr;
};

// Adam and AdamW on any number of tensors, on a GPU or the host. It needs no
// daemon, never changes a gradient, and gives the same bits on every run. Not
// thread-safe; calls on different streams must be ordered by the caller.
//
// For an optimizer that belongs to a Run, Step and Prune only stage their work,
// and Run::Commit carries it out.
class FusedAdam {
 public:
  class Impl;

  static absl::StatusOr<FusedAdam> Create(Device device,
                                          std::span<const Parameter> parameters,
                                          Stream stream = nullptr);
  explicit FusedAdam(std::shared_ptr<Impl> impl);

  // Queues one update. Waits for the GPU only when 8 steps ahead of it.
  absl::Status Step(const StepInput& input, Stream stream = nullptr);

  // Prunes a parameter to 2:4 and keeps it so: of every four elements that lie
  // `stride` apart, the two largest in magnitude stay, and ties go to the
  // lower index. A stride of 1 prunes along the rows of a row-major matrix.
  absl::Status Prune(size_t parameter, uint64_t stride = 1,
                     Stream stream = nullptr);

  std::span<const Parameter> parameters() const;

 private:
  std::shared_ptr<Impl> impl_;
};

}  // namespace gpumemd

#endif  // GPUMEMD_FUSED_ADAM_H_
