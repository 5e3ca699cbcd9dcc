// From the gradients' norm to each tensor's decision, for CPU and GPU.

#ifndef GPUMEMD_KERNELS_DECIDE_H_
#define GPUMEMD_KERNELS_DECIDE_H_

#include <cmath>
#include <cstdint>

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

struct Verdict {
  double norm;
  double gradient_factor;
  bool skip;
};

GPUMEMD_PORTABLE Verdict Judge(const Step& step, double squared_norm) {
  Verdict verdict = {
      .norm = NAN,
      .gradient_factor = UnscaleFactor(step),
      .skip = step.found_inf != nullptr && *step.found_inf != 0,
  };
  if (step.max_norm > 0) {
    verdict.norm = sqrt(squared_norm);
    verdict.skip = verdict.skip || !(verdict.norm < INFINITY);
    // The small term is that of torch.nn.utils.clip_grad_norm_.
    const double clip = step.max_norm / (verdict.norm + 1e-6);
    if (clip < 1) verdict.gradient_factor *= clip;
  }
  return verdict;
}

GPUMEMD_PORTABLE void Report(const Step& step, const Verdict& verdict) {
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
  decision.masked = input.masked;
  decision.step_count = *tensor.step_count + 1;
  decision.coefficients = Adam::Prepare(
      step.groups[tensor.group], decision.step_count, verdict.gradient_factor);
}

// Idempotent, so that a repair may repeat it.
GPUMEMD_PORTABLE void CountStep(const Step& step, uint32_t index) {
  const TensorDecision& decision = step.decisions[index];
  if (decision.active) *step.tensors[index].step_count = decision.step_count;
}

}  // namespace gpumemd::kernels

#endif  // GPUMEMD_KERNELS_DECIDE_H_
