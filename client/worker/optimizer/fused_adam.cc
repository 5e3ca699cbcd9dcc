#include "gpumemd/fused_adam.h"

#include <memory>
#include <utility>

#include "client/worker/optimizer/fused_adam_impl.h"
#include "platform/status_macros.h"

namespace gpumemd {
namespace {

using Mode = FusedAdam::Impl::Mode;

absl::Status RunEnded() {
  return absl::FailedPreconditionError(
      "this optimizer's run has ended, so nothing would commit the update; "
      "resume the job again");
}

}  // namespace

absl::StatusOr<FusedAdam> FusedAdam::Create(
    Device device, std::span<const Parameter> parameters, Stream stream) {
  ASSIGN_OR_RETURN(auto backend, Backend::Create(device));
  ASSIGN_OR_RETURN(StepPlan plan, StepPlan::Create(std::move(backend),
                                                   parameters, {}, stream));
  return FusedAdam(std::make_shared<Impl>(std::move(plan)));
}

FusedAdam::FusedAdam(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}

absl::Status FusedAdam::Step(const StepInput& input, Stream stream) {
  if (impl_->mode == Mode::kRunEnded) return RunEnded();
  ASSIGN_OR_RETURN(CheckedStep step, impl_->plan.Check(input));
  if (impl_->mode == Mode::kImmediate) {
    RETURN_IF_ERROR(impl_->plan.Decide(step, stream));
    return impl_->plan.Update(stream);
  }
  if (!impl_->staged.empty()) {
    return absl::FailedPreconditionError(
        "the optimizer's last step or pruning is staged and not committed; "
        "commit the run before stepping again");
  }
  impl_->staged.step = std::move(step);
  return absl::OkStatus();
}

absl::Status FusedAdam::Prune(size_t parameter, uint64_t stride,
                              Stream stream) {
  if (impl_->mode == Mode::kRunEnded) return RunEnded();
  RETURN_IF_ERROR(impl_->plan.CheckPrune(parameter, stride));
  if (impl_->mode == Mode::kImmediate) {
    return impl_->plan.Prune(parameter, stride, stream);
  }
  if (!impl_->staged.prune_strides.emplace(parameter, stride).second) {
    return absl::FailedPreconditionError(
        "the parameter's pruning is staged already; commit the run before "
        "pruning it again");
  }
  return absl::OkStatus();
}

std::span<const Parameter> FusedAdam::parameters() const {
  return impl_->plan.parameters();
}

}  // namespace gpumemd
