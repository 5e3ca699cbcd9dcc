// A TensorSpec's strides, and how messages show it.

#ifndef GPUMEMD_CLIENT_MEMORY_SPEC_TEXT_H_
#define GPUMEMD_CLIENT_MEMORY_SPEC_TEXT_H_

#include <cstdint>
#include <string>
#include <vector>

#include "gpumemd/tensor.h"

namespace gpumemd {

// Leaves the spec's own in `strides`, or else the row-major ones.
void FillInStrides(const TensorSpec& spec, std::vector<int64_t>& strides);

// As "float32 [2, 3]", with the strides unless they are row-major.
std::string DescribeSpec(const TensorSpec& spec);

}  // namespace gpumemd

#endif  // GPUMEMD_CLIENT_MEMORY_SPEC_TEXT_H_
