#include "gpumemd/loss_scale.h"

#include "client/worker/backend/backend.h"
#include "client/worker/optimizer/describe.h"
#include "platform/status_macros.h"

namespace gpumemd {

absl::Status UpdateLossScale(Device device, LossScale* state,
                             const LossScaleOptions& options, Stream stream) {
  ASSIGN_OR_RETURN(kernels::LossScale * on_device, Describe(state));
  ASSIGN_OR_RETURN(const auto checked, Describe(options));
  ASSIGN_OR_RETURN(const auto launcher, MakeKernels(device));
  return launcher->UpdateLossScale(on_device, checked, stream);
}

}  // namespace gpumemd
