// From the gradients' norm to each tensor's decision, for CPU and GPU.

#ifndef GPUMEMD_KERNELS_DECIDE_H_
#define GPUMEMD_KERNELS_DECIDE_H_

#include <cmath>
#include <cstdint>

#include "kernels/rules/select.h"
#include "kernels/step.h"

namespace gpumemd::kernels {

GPUMEMD_PORTABLE uint32_t NormParts(const Step& step) {
  return step.tile_count < kMaxNormParts ? step.tile_count : kMaxNormParts;
}

// Part i of the norm covers tiles [NormPartStart(i), NormPartStart(i + 1)).
GPUMEMD_PORTABLE uint32_t NormPartStart(const Step& step, uint32_t part) {
  return static_cast<uint32_t>(uint64_t{step.tile_count} * part /
                               NormParts(step));
}

// What a stored gradient is multiplied by before clipping.
GPUMEMD_PORTABLE double UnscaleFactor(const Step& step) {
  return step.gradient_factor /
         (step.loss_scale != nullptr ? *step.loss_scale : 1.0);
}

// The greater, or NaN if either is.
GPUMEMD_PORTABLE double Larger(double a, double b) {
  return a > b || std::isnan(a) ? a : b;
}

GPUMEMD_PORTABLE TileSums Combine(const Step& step, TileSums a, TileSums b) {
  return {a.first + b.first, step.rule == Rule::kLamb
                                 ? a.second + b.second
                                 : Larger(a.second, b.second)};
}

GPUMEMD_PORTABLE void StoreTensorSums(const Step& step, uint32_t index,
                                      TileSums sums) {
  const double replicas = step.tensors[index].replicas;
  step.tensor_sums[index] = sums.first / replicas;
  step.tensor_sums[step.tensor_count + index] =
      step.rule == Rule::kLamb ? sums.second / replicas : sums.second;
}

GPUMEMD_PORTABLE bool FoundInf(const Step& step) {
  return step.found_inf != nullptr && *step.found_inf != 0;
}

// As in torch.nn.utils.clip_grad_norm_. NaN stays NaN.
GPUMEMD_PORTABLE double ClipFactor(double norm, double max_norm) {
  const double factor = max_norm / (norm + 1e-6);
  return factor > 1 ? 1 : factor;
}

struct Verdict {
  double norm;
  double clip_factor;
  bool skip;
};

GPUMEMD_PORTABLE Verdict Judge(const Step& step, double sum_of_parts) {
  if (step.max_norm <= 0) return {NAN, 1, FoundInf(step)};
  const double norm =
      sqrt(step.squared_norm != nullptr ? *step.squared_norm : sum_of_parts);
  return {norm, ClipFactor(norm, step.max_norm),
          FoundInf(step) || !(norm < INFINITY)};
}

// How many of norm_parts Judge wants summed.
GPUMEMD_PORTABLE uint32_t PartsToJudge(const Step& step) {
  return step.max_norm > 0 && step.squared_norm == nullptr ? NormParts(step)
                                                           : 0;
}

GPUMEMD_PORTABLE void Report(const Step& step, const Verdict& verdict) {
  if (step.overflow != nullptr && verdict.skip) *step.overflow = 1;
  if (step.report == nullptr) return;
  step.report[0] = static_cast<float>(verdict.norm);
  step.report[1] = verdict.skip ? 1 : 0;
}

GPUMEMD_PORTABLE void DecideTensor(const Step& step, const Verdict& verdict,
                                   uint32_t index) {
  const TensorEntry& tensor = step.tensors[index];
  const TensorInput& input = step.inputs[index];
  TensorDecision& decision = step.decisions[index];
  decision.active = input.gradient != nullptr && !verdict.skip;
  if (!decision.active) return;
  const Group& group = step.groups[tensor.group];
  const int64_t count = *tensor.step_count + 1;
  const double factor = UnscaleFactor(step) * verdict.clip_factor;
  decision.masked = input.masked;
  decision.step_count = count;
  decision.unscale =
      group.unscale_gradients ? static_cast<float>(UnscaleFactor(step)) : 1;
  TensorStep now = {count, factor, tensor.matrix};
  if (step.rule == Rule::kNovoGrad) {
    const double norm = group.max_norm
                            ? step.tensor_sums[step.tensor_count + index]
                            : sqrt(step.tensor_sums[index]);
    now.running_norm = decision.gradient_norm = NovoGrad::BlendNorm(
        group, count, *tensor.gradient_norm, norm * verdict.clip_factor);
  }
  WithRule(step.rule, [&](auto rule) {
    decision.coefficients = decltype(rule)::Prepare(group, now);
  });
}

GPUMEMD_PORTABLE void AdaptTensor(const Step& step, uint32_t index) {
  step.decisions[index].coefficients.step_size = Lamb::Adapt(
      step.groups[step.tensors[index].group], step.tensor_sums[index],
      step.tensor_sums[step.tensor_count + index]);
}

// Stores a tensor's scalar state.
GPUMEMD_PORTABLE void CountStep(const Step& step, uint32_t index) {
  const TensorDecision& decision = step.decisions[index];
  if (!decision.active) return;
  *step.tensors[index].step_count = decision.step_count;
  if (step.rule == Rule::kNovoGrad) {
    *step.tensors[index].gradient_norm = decision.gradient_norm;
  }
}

}  // namespace gpumemd::kernels

#endif  // GPUMEMD_KERNELS_DECIDE_H_
