// Batch normalisation's kernels. Each direction is two calls, between which
// ranks exchange a few numbers for each channel.

#ifndef GPUMEMD_KERNELS_BATCH_NORM_BATCH_NORM_H_
#define GPUMEMD_KERNELS_BATCH_NORM_BATCH_NORM_H_

#include <cstdint>
#include <memory>

#include "absl/status/status.h"
#include "kernels/float_type.h"

struct CUstream_st;

namespace gpumemd::kernels::batch_norm {

// A dense [outer][channels][inner] tensor.
struct Shape {
  int64_t outer;
  int64_t channels;
  int64_t inner;
  FloatType type;
};

// What a part of one channel adds up to. Forward: the mean and the squared
// deviations from it. Backward: the sums of g and of g * (x - mean).
struct alignas(16) Partial {
  float count;
  float first;
  float second;
};

struct Moments {
  double count;
  double mean;
  double squared_deviations;
};

struct GradientSums {
  double plain;
  double centred;
};

// Forward:  y  = (x - mean) * scale + shift
// Backward: dx = (g - shift - (x - mean) * slope) * scale
struct alignas(16) Coefficients {
  float mean;
  float scale;
  float shift;
  float slope;
};

// What forward keeps for backward.
struct Saved {
  float mean;
  float inverse_deviation;
  float inverse_count;  // 0 where the batch had no part in the statistics.
};

struct Forward {
  Shape shape;
  const void* input;
  const void* residual;  // Or null.
  void* output;
  bool relu;

  FloatType parameter_type;
  const void* weight;  // Or null.
  const void* bias;    // Or null.
  double epsilon;

  bool training;  // Otherwise the running statistics are read, not updated.
  FloatType running_type;
  void* running_mean;  // Both or neither may be null.
  void* running_variance;
  int64_t* batches;  // Or null.
  double momentum;   // Negative for 1 / *batches.

  Saved* saved;
  Partial* partials;
  Coefficients* coefficients;
  int ranks;
  Moments* own;             // [channels]; with several ranks only.
  const Moments* gathered;  // [ranks][channels]; likewise.
};

struct Backward {
  Shape shape;
  const void* input;
  const void* relu_output;  // Null without a ReLU.
  const void* output_gradient;
  void* input_gradient;  // Each of the four results may be null.
  void* residual_gradient;
  void* weight_gradient;
  void* bias_gradient;

  FloatType parameter_type;
  const void* weight;
  const Saved* saved;

  Partial* partials;
  Coefficients* coefficients;
  GradientSums* sums;  // [channels]; null if no other rank adds to them.
};

// The order of every sum depends on the shape and the pointers' alignment
// alone, so each run gives the same bits.
class Kernels {
 public:
  virtual ~Kernels() = default;

  // The room that `partials` needs.
  virtual int64_t PartialsPerChannel(const Shape& shape) const = 0;

  // In training only. Counts the batch, and leaves `own` to be gathered.
  virtual absl::Status Measure(const Forward& pass,
                               CUstream_st* stream) const = 0;
  virtual absl::Status Normalize(const Forward& pass,
                                 CUstream_st* stream) const = 0;
  // Gives the parameters' gradients, and leaves `sums` to be added up.
  virtual absl::Status Sum(const Backward& pass, CUstream_st* stream) const = 0;
  virtual absl::Status Propagate(const Backward& pass,
                                 CUstream_st* stream) const = 0;
};

std::unique_ptr<Kernels> MakeCpuKernels();
std::unique_ptr<Kernels> MakeCudaKernels(int ordinal);

}  // namespace gpumemd::kernels::batch_norm

#endif  // GPUMEMD_KERNELS_BATCH_NORM_BATCH_NORM_H_
