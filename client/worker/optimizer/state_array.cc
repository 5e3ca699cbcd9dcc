#include <algorithm>
#include <cstdint>

#include "client/worker/optimizer/describe.h"
#include "gpumemd/fused_optimizer.h"
#include "kernels/cpu/columns.h"
#include "platform/status_macros.h"

namespace gpumemd {
namespace {

namespace cpu = kernels::cpu;

// Calls body(column, extent, sign) for each part of the array.
template <typename Body>
absl::Status ForEachPart(const StateArray& array, uint64_t size,
                         const float* values, Body body) {
  if (size == 0) return absl::OkStatus();
  if (values == nullptr) return absl::InvalidArgumentError("values is null");
  const bool is_signed = array.dtype != DType::kUInt8;
  const absl::StatusOr<kernels::Column> column =
      DescribeMoment("state", array, /*required=*/true, is_signed);
  if (!column.ok()) {
    return absl::InvalidArgumentError("the array " +
                                      std::string(column.status().message()));
  }
  constexpr uint64_t kPart = 1 << 16;
#pragma omp parallel for if (size > kPart)
  for (uint64_t start = 0; start < size; start += kPart) {
    body(*column, {start, static_cast<uint32_t>(std::min(kPart, size - start))},
         is_signed ? cpu::Sign::kAny : cpu::Sign::kNonNegative);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status StateArray::Decode(uint64_t size, float* values) const {
  return ForEachPart(
      *this, size, values,
      [&](const kernels::Column& column, cpu::Extent extent, cpu::Sign sign) {
        float* into = values + extent.start;
        const float* loaded = cpu::Load(column, extent, into, sign);
        if (loaded != into) std::copy_n(loaded, extent.size, into);
      });
}

absl::Status StateArray::Encode(uint64_t size, const float* values) const {
  return ForEachPart(
      *this, size, values,
      [&](const kernels::Column& column, cpu::Extent extent, cpu::Sign sign) {
        cpu::Store(column, extent, values + extent.start, sign);
      });
}

}  // namespace gpumemd
