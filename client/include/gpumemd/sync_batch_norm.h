#ifndef GPUMEMD_SYNC_BATCH_NORM_H_
#define GPUMEMD_SYNC_BATCH_NORM_H_

#include <cstdint>
#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "gpumemd/communicator.h"
#include "gpumemd/device.h"
#include "gpumemd/tensor.h"

namespace gpumemd {

// One rank's part of a batch: dense [outer][channels][inner]. NCHW has
// outer = N and inner = H * W; NHWC has outer = N * H * W and inner = 1. Ranks
// must agree on `channels` alone, and a part may be empty.
struct BatchShape {
  int64_t outer = 0;
  int64_t channels = 0;
  int64_t inner = 1;
  DType dtype = DType::kFloat32;  // float32, float16 or bfloat16.
};

// Whose mean and variance normalise the batch. The values are the C ABI's.
enum class BatchStatistics : int32_t {
  kAllRanks = 0,  // Forward and Backward are then collective.
  kThisRank = 1,
  kRunning = 2,  // Only read.
};

// What Forward and Backward of one batch share. Here and below, pointers are to
// device memory, and inputs and outputs must not overlap.
struct BatchNormInput {
  static constexpr int kSavedPerChannel = 3;

  BatchShape shape;
  BatchStatistics statistics = BatchStatistics::kAllRanks;
  const void* input = nullptr;
  DType parameter_dtype = DType::kFloat32;
  const void* weight = nullptr;  // Null for ones.
  // kSavedPerChannel * channels values that Forward writes for Backward.
  float* saved = nullptr;
  // WorkspaceBytes of scratch, aligned to 16 bytes, for this call's work alone.
  void* workspace = nullptr;
};

// output = normalised input * weight + bias + residual, then the ReLU.
struct BatchNormForward {
  void* output = nullptr;
  const void* bias = nullptr;      // Null for zeros.
  const void* residual = nullptr;  // Optional; shaped like the input.
  bool relu = false;
  double epsilon = 1e-5;

  // Optional. They move by `momentum` toward the batch's mean and unbiased
  // variance, where the batch is large enough to have them.
  DType running_dtype = DType::kFloat32;
  void* running_mean = nullptr;
  void* running_variance = nullptr;
  int64_t* batches = nullptr;  // Optional; counts the calls that train.
  double momentum = 0.1;       // Negative for a plain average over `batches`.
};

struct BatchNormBackward {
  const void* output_gradient = nullptr;
  const void* relu_output = nullptr;  // Forward's output, if it had a ReLU.
  // Each is optional, and overwritten. The parameters' gradients cover this
  // rank's part, to be reduced with the model's other gradients.
  void* input_gradient = nullptr;
  void* residual_gradient = nullptr;
  void* weight_gradient = nullptr;
  void* bias_gradient = nullptr;
};

// Batch normalisation over the ranks of a communicator, on its device. It keeps
// no state, so one object serves any number of layers. The calls give the same
// bits on every run, never wait for the GPU, and can be captured in a graph.
class SyncBatchNorm {
 public:
  static absl::StatusOr<SyncBatchNorm> Create(Communicator communicator);
  SyncBatchNorm(SyncBatchNorm&&) noexcept;
  SyncBatchNorm& operator=(SyncBatchNorm&&) noexcept;
  ~SyncBatchNorm();

  absl::StatusOr<uint64_t> WorkspaceBytes(const BatchShape& shape) const;

  absl::Status Forward(const BatchNormInput& input,
                       const BatchNormForward& forward,
                       Stream stream = nullptr);
  absl::Status Backward(const BatchNormInput& input,
                        const BatchNormBackward& backward,
                        Stream stream = nullptr);

 private:
  struct Impl;
  explicit SyncBatchNorm(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace gpumemd

#endif  // GPUMEMD_SYNC_BATCH_NORM_H_
