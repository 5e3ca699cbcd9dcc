#include "client/worker/collectives/host_reduce.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <type_traits>

#include "kernels/float_type.h"

namespace gpumemd {
namespace {

constexpr uint64_t kBlock = 1024;

template <typename T>
struct Native {
  using Storage = T;
  static T Widen(T value) { return value; }
  static T Narrow(T value) { return value; }
};

template <typename Wide>
void Combine(Wide* total, const Wide* row, uint64_t count, ReduceOp op) {
  // Signed overflow is undefined, and unsigned arithmetic has the same bits.
  using Ring = std::conditional_t<std::is_integral_v<Wide>, uint64_t, Wide>;
  const auto apply = [&](auto combine) {
#pragma omp simd
    for (uint64_t i = 0; i < count; ++i) total[i] = combine(total[i], row[i]);
  };
  if (op == ReduceOp::kMin) {
    apply([](Wide a, Wide b) { return b < a || std::isnan(b) ? b : a; });
  } else if (op == ReduceOp::kMax) {
    apply([](Wide a, Wide b) { return b > a || std::isnan(b) ? b : a; });
  } else if (op == ReduceOp::kProduct) {
    apply([](Ring a, Ring b) { return a * b; });
  } else {
    apply([](Ring a, Ring b) { return a + b; });
  }
}

template <typename Format, typename Wide>
void ReduceAs(std::span<const void* const> rows, void* result, uint64_t count,
              ReduceOp op) {
  using Storage = typename Format::Storage;
  using Value = decltype(Format::Widen(Storage{}));
  std::array<Wide, kBlock> total;
  std::array<Wide, kBlock> next;
  for (uint64_t first = 0; first < count; first += kBlock) {
    const uint64_t length = std::min(kBlock, count - first);
    for (size_t r = 0; r < rows.size(); ++r) {
      const Storage* row = static_cast<const Storage*>(rows[r]) + first;
      Wide* wide = r == 0 ? total.data() : next.data();
#pragma omp simd
      for (uint64_t i = 0; i < length; ++i) {
        // NOLINTNEXTLINE(bugprone-signed-char-misuse): int8 is a number here.
        wide[i] = static_cast<Wide>(Format::Widen(row[i]));
      }
      if (r > 0) Combine(total.data(), next.data(), length, op);
    }
    if (op == ReduceOp::kMean) {
      const auto ranks = static_cast<Wide>(rows.size());
      for (uint64_t i = 0; i < length; ++i) total[i] /= ranks;
    }
    Storage* out = static_cast<Storage*>(result) + first;
#pragma omp simd
    for (uint64_t i = 0; i < length; ++i) {
      out[i] = Format::Narrow(static_cast<Value>(total[i]));
    }
  }
}

auto ReducerFor(DType dtype) {
  switch (dtype) {
    case DType::kFloat16:
      return ReduceAs<kernels::Float16, double>;
    case DType::kBFloat16:
      return ReduceAs<kernels::BFloat16, double>;
    case DType::kFloat32:
      return ReduceAs<Native<float>, double>;
    case DType::kFloat64:
      return ReduceAs<Native<double>, double>;
    case DType::kInt8:
      return ReduceAs<Native<int8_t>, int64_t>;
    case DType::kInt32:
      return ReduceAs<Native<int32_t>, int64_t>;
    case DType::kInt64:
      return ReduceAs<Native<int64_t>, int64_t>;
    case DType::kUInt32:
      return ReduceAs<Native<uint32_t>, uint64_t>;
    case DType::kUInt64:
      return ReduceAs<Native<uint64_t>, uint64_t>;
    default:
      return ReduceAs<Native<uint8_t>, uint64_t>;
  }
}

}  // namespace

void ReduceRows(std::span<const void* const> rows, void* result, uint64_t count,
                DType dtype, ReduceOp op) {
  ReducerFor(dtype)(rows, result, count, op);
}

}  // namespace gpumemd
