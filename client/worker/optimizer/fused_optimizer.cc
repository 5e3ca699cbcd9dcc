#include "gpumemd/fused_optimizer.h"

#include <memory>
#include <utility>

#include "client/worker/optimizer/step_plan.h"
#include "platform/status_macros.h"

namespace gpumemd {

struct FusedOptimizer::Impl {
  StepPlan plan;
};

absl::StatusOr<FusedOptimizer> FusedOptimizer::Create(
    Device device, Rule rule, std::span<const Parameter> parameters,
    Stream stream, const MuonOptions& muon) {
  ASSIGN_OR_RETURN(StepPlan plan,
                   StepPlan::Create(device, rule, parameters, muon, stream));
  return FusedOptimizer(std::make_shared<Impl>(Impl{std::move(plan)}));
}

FusedOptimizer::FusedOptimizer(std::shared_ptr<Impl> impl)
    : impl_(std::move(impl)) {}

uint64_t FusedOptimizer::scratch_bytes() const {
  const auto& muon = impl_->plan.muon();
  return muon.has_value() ? muon->scratch_bytes() : 0;
}

std::string FusedOptimizer::product_library() const {
  const auto& muon = impl_->plan.muon();
  return muon.has_value() ? muon->library() : "";
}

absl::Status FusedOptimizer::Step(const StepInput& input, Stream stream) {
  ASSIGN_OR_RETURN(CheckedStep step, impl_->plan.Check(input));
  return impl_->plan.Step(step, stream);
}

absl::Status FusedOptimizer::SquaredNorm(const StepInput& input, double* result,
                                         Stream stream) {
  if (result == nullptr) return absl::InvalidArgumentError("result is null");
  ASSIGN_OR_RETURN(CheckedStep step,
                   impl_->plan.Check(input, /*for_norm=*/true));
  return impl_->plan.SquaredNorm(step, result, stream);
}

absl::Status FusedOptimizer::SetMask(size_t parameter, const uint8_t* mask,
                                     Stream stream) {
  return impl_->plan.SetMask(parameter, mask, stream);
}

std::span<const Parameter> FusedOptimizer::parameters() const {
  return impl_->plan.parameters();
}

}  // namespace gpumemd
