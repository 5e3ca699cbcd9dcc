#include "gpumemd/fused_optimizer.h"

#include <memory>
#include <utility>

#include "client/worker/optimizer/fused_optimizer_impl.h"
#include "platform/status_macros.h"

namespace gpumemd {
namespace {

using Mode = FusedOptimizer::Impl::Mode;

absl::Status RunEnded() {
  return absl::FailedPreconditionError(
      "this optimizer's run has ended, so nothing would commit the update; "
      "resume the job again");
}

}  // namespace

absl::StatusOr<FusedOptimizer> FusedOptimizer::Create(
    Device device, Rule rule, std::span<const Parameter> parameters,
    Stream stream) {
  ASSIGN_OR_RETURN(auto backend, Backend::Create(device));
  ASSIGN_OR_RETURN(StepPlan plan, StepPlan::Create(std::move(backend), rule,
                                                   parameters, {}, stream));
  return FusedOptimizer(std::make_shared<Impl>(std::move(plan)));
}

FusedOptimizer::FusedOptimizer(std::shared_ptr<Impl> impl)
    : impl_(std::move(impl)) {}

absl::Status FusedOptimizer::Step(const StepInput& input, Stream stream) {
  if (impl_->mode == Mode::kRunEnded) return RunEnded();
  ASSIGN_OR_RETURN(CheckedStep step, impl_->plan.Check(input));
  if (impl_->mode == Mode::kImmediate) {
    RETURN_IF_ERROR(impl_->plan.Decide(step, stream));
    return impl_->plan.Update(stream);
  }
  if (!impl_->staged.empty()) {
    return absl::FailedPreconditionError(
        "the optimizer's last step or mask is staged and not committed; "
        "commit the run before stepping again");
  }
  impl_->staged.step = std::move(step);
  return absl::OkStatus();
}

absl::Status FusedOptimizer::SquaredNorm(const StepInput& input, double* result,
                                         Stream stream) {
  if (impl_->mode == Mode::kRunEnded) return RunEnded();
  if (result == nullptr) return absl::InvalidArgumentError("result is null");
  ASSIGN_OR_RETURN(CheckedStep step,
                   impl_->plan.Check(input, /*for_norm=*/true));
  return impl_->plan.SquaredNorm(step, result, stream);
}

absl::Status FusedOptimizer::SetMask(size_t parameter, const uint8_t* mask,
                                     Stream stream) {
  if (impl_->mode == Mode::kRunEnded) return RunEnded();
  RETURN_IF_ERROR(impl_->plan.CheckMask(parameter, mask));
  if (impl_->mode == Mode::kImmediate) {
    return impl_->plan.SetMask(parameter, mask, stream);
  }
  impl_->staged.masks[parameter] = mask;
  return absl::OkStatus();
}

std::span<const Parameter> FusedOptimizer::parameters() const {
  return impl_->plan.parameters();
}

}  // namespace gpumemd
