#include "client/memory/spec_text.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace gpumemd {

void FillInStrides(const TensorSpec& spec, std::vector<int64_t>& strides) {
  strides = spec.strides;
  if (!strides.empty()) return;
  strides.resize(spec.shape.size());
  int64_t stride = 1;
  for (size_t i = strides.size(); i-- > 0;) {
    strides[i] = stride;
    // TensorBytes refuses such a shape.
    if (__builtin_mul_overflow(stride, std::max<int64_t>(spec.shape[i], 1),
                               &stride)) {
      stride = INT64_MAX;
    }
  }
}

std::string DescribeSpec(const TensorSpec& spec) {
  std::string text = absl::StrFormat("%s [%s]", DTypeName(spec.dtype),
                                     absl::StrJoin(spec.shape, ", "));
  std::vector<int64_t> row_major;
  FillInStrides({.shape = spec.shape}, row_major);
  if (spec.strides.empty() || spec.strides == row_major) return text;
  return text + " with strides [" + absl::StrJoin(spec.strides, ", ") + "]";
}

}  // namespace gpumemd
