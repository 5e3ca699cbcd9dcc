#ifndef GPUMEMD_KERNELS_KERNELS_H_
#define GPUMEMD_KERNELS_KERNELS_H_

#include <cstdint>
#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/axpby.h"
#include "kernels/loss_scale.h"
#include "kernels/rules/select.h"
#include "kernels/step.h"

struct CUstream_st;

namespace gpumemd::kernels {

using Stream = CUstream_st*;

// One device's kernels. Each call is ordered on `stream`, and none waits for
// the GPU.
class Kernels {
 public:
  virtual ~Kernels() = default;

  virtual absl::Status Run(Pass pass, const Step& step,
                           Stream stream) const = 0;
  // Carries out step.decisions, for the tensors of step.range.
  virtual absl::Status Update(const AnyPass& pass, const Step& step,
                              Stream stream) const = 0;
  // See SetMaskByte.
  virtual absl::Status SetMask(const TensorEntry& tensor, const uint8_t* mask,
                               Stream stream) const = 0;
  // `sizes` gives the tensors and their tiles.
  virtual absl::Status Axpby(const Step& sizes, const AxpbyInput& input,
                             Stream stream) const = 0;
  virtual absl::Status UpdateLossScale(LossScale* state,
                                       const LossScaleOptions& options,
                                       Stream stream) const = 0;
};

std::unique_ptr<Kernels> MakeCpuKernels();
#if GPUMEMD_HAS_CUDA
// Creates the GPU's primary context if need be, and loads the kernels.
absl::StatusOr<std::unique_ptr<Kernels>> MakeCudaKernels(int ordinal);
#endif

}  // namespace gpumemd::kernels

#endif  // GPUMEMD_KERNELS_KERNELS_H_
