// out = a * x + b * y over lists of tensors, for CPU and GPU.

#ifndef GPUMEMD_KERNELS_AXPBY_H_
#define GPUMEMD_KERNELS_AXPBY_H_

#include <cmath>

#include "kernels/column.h"
#include "kernels/decide.h"

namespace gpumemd::kernels {

// None has scales, and `x` and `y` may have no data.
struct AxpbyOperands {
  Column x;
  Column y;
  Column out;
};

struct AxpbyInput {
  const AxpbyOperands* operands;  // One per tensor.
  double a;
  double b;
  const float* divisor;  // Optional; divides `a`.
  // Optional. Then `a` is the factor that clips this norm to max_norm, and
  // where that is 1 nothing is done.
  const double* norm;
  bool norm_is_squared;
  double max_norm;
  float* overflow;  // Optional; set to 1 if a result is not finite.
};

GPUMEMD_PORTABLE float FactorOfX(const AxpbyInput& input) {
  if (input.norm != nullptr) {
    const double norm = input.norm_is_squared ? sqrt(*input.norm) : *input.norm;
    return static_cast<float>(ClipFactor(norm, input.max_norm));
  }
  return static_cast<float>(input.a /
                            (input.divisor != nullptr ? *input.divisor : 1.0));
}

GPUMEMD_PORTABLE bool IsFinite(float value) {
  return MagnitudeBits(value) < 0x7f800000U;
}

}  // namespace gpumemd::kernels

#endif  // GPUMEMD_KERNELS_AXPBY_H_
