#include "client/worker/sparsity/search_matrix.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "absl/strings/str_format.h"
#include "kernels/sparsity/exchange.h"

namespace gpumemd::sparsity::internal {
namespace {

using kernels::sparsity::kColumnAlignment;
using kernels::sparsity::kMaxPitch;

constexpr uint64_t kWorthThreads = 1 << 20;

// A row's two largest are kept in any order, so they may be cut to its third
// largest. And an offset changes every order's total alike.
struct Row {
  bool finite = true;
  double low = 0;
  double range = 0;
  // Far above all that a simple order drops.
  double ceiling = 0;
  double variance = 0;
  double larger_half = 0;

  double Clip(float value) const {
    return std::min(std::abs(value) - low, range);
  }
};

// The columns by total magnitude, dealt out to the groups so that large ones
// are apart.
std::vector<uint64_t> Deal(std::span<const float> matrix, uint64_t columns) {
  std::vector<double> totals(columns);
  for (uint64_t row = 0; row < matrix.size(); row += columns) {
    for (uint64_t i = 0; i < columns; ++i) {
      const float value = matrix[row + i];
      totals[i] += std::isfinite(value) ? std::abs(value) : 0;
    }
  }
  std::vector<uint64_t> ranked(columns), dealt(columns);
  std::iota(ranked.begin(), ranked.end(), 0);
  std::ranges::stable_sort(ranked, {}, [&](uint64_t i) { return -totals[i]; });
  const uint64_t groups = columns / 4;
  for (uint64_t i = 0; i < columns; ++i) {
    dealt[i % groups * 4 + i / groups] = ranked[i];
  }
  return dealt;
}

float LargestDropped(std::span<const float> values,
                     std::span<const uint64_t> order) {
  float dropped = 0;
  for (size_t i = 0; i < order.size(); i += 4) {
    const auto at = [&](size_t k) { return std::abs(values[order[i + k]]); };
    const float a = at(0), b = at(1), c = at(2), d = at(3);
    dropped = std::max({dropped, std::min(std::max(a, b), std::min(c, d)),
                        std::min(std::max(c, d), std::min(a, b))});
  }
  return dropped;
}

// `scratch` has the size of `values`.
Row Describe(std::span<const float> values, std::span<const uint64_t> dealt,
             std::span<float> scratch) {
  Row row;
  for (size_t i = 0; i < values.size(); ++i) {
    scratch[i] = std::abs(values[i]);
    if (!std::isfinite(values[i])) return {.finite = false};
  }
  const std::span<float> half = scratch.first(scratch.size() / 2);
  std::ranges::nth_element(scratch, half.end(), std::greater());
  row.larger_half = std::accumulate(half.begin(), half.end(), 0.0);
  const float median = std::ranges::min(half);
  std::ranges::partial_sort(scratch, scratch.begin() + 3, std::greater());
  row.low = std::ranges::min(scratch);
  row.range = scratch[2] - row.low;
  const double usual =
      std::max(LargestDropped(values, dealt), median) - row.low;
  row.ceiling = usual > 0 ? std::min(row.range, 4 * usual) : row.range;
  return row;
}

// For each column, 1 unless it is above the ceiling of most rows.
std::vector<float> Ordinary(std::span<const float> matrix, uint64_t columns,
                            std::span<const Row> rows) {
  std::vector<uint32_t> above(columns);
  uint64_t used = 0;
  for (uint64_t row = 0; row < rows.size(); ++row) {
    used += rows[row].range > 0 ? 1 : 0;
    if (rows[row].ceiling == rows[row].range) continue;
    const auto limit = static_cast<float>(rows[row].low + rows[row].ceiling);
    for (uint64_t i = 0; i < columns; ++i) {
      above[i] += std::abs(matrix[row * columns + i]) > limit ? 1 : 0;
    }
  }
  std::vector<float> ordinary(columns);
  for (uint64_t i = 0; i < columns; ++i) {
    ordinary[i] = above[i] > used / 2 ? 0 : 1;
  }
  return ordinary;
}

// Outlier columns are cut too, or they would leave the rest few of the 8 bits.
// Dropping one still costs in most rows, so no good order does. A value that is
// large in its own row alone has no such guard, and keeps its size.
void CutOutliers(Row& row, std::span<const float> values,
                 std::span<const float> ordinary) {
  if (row.ceiling < row.range) {
    float largest = 0;
    for (size_t i = 0; i < values.size(); ++i) {
      largest = std::max(largest, std::abs(values[i]) * ordinary[i]);
    }
    row.range = std::clamp(largest - row.low, row.ceiling, row.range);
  }
}

double Variance(const Row& row, std::span<const float> values) {
  double sum = 0, squares = 0;
  for (const float value : values) {
    sum += row.Clip(value);
    squares += row.Clip(value) * row.Clip(value);
  }
  const auto count = static_cast<double>(values.size());
  return std::max(0.0, squares / count - sum / count * sum / count);
}

// One row of bytes: a row of the matrix, times a scale.
struct Line {
  uint64_t row;
  double scale;
};

// What a row keeps is proportional to its scale. So a row far larger than the
// others is split into equal parts, and does not cost them their precision.
std::vector<Line> Split(std::span<const Row> rows) {
  double largest = 0, total = 0, used = 0;
  for (const Row& row : rows) {
    largest = std::max(largest, row.range);
    total += row.range;
    used += row.range > 0 ? 1 : 0;
  }
  std::vector<Line> lines;
  if (used == 0) return lines;
  const double top = std::min(largest, 2 * total / used);
  for (uint64_t i = 0; i < rows.size(); ++i) {
    const double parts = std::ceil(rows[i].range / top);
    if (parts == 0) continue;
    lines.insert(lines.end(), static_cast<size_t>(parts),
                 {i, 255 / top / parts});
  }
  return lines;
}

}  // namespace

absl::StatusOr<SearchMatrix> PrepareSearch(std::span<const float> matrix,
                                           uint64_t columns) {
  std::vector<Row> rows(matrix.size() / columns);
  const std::vector<uint64_t> dealt = Deal(matrix, columns);
  constexpr uint64_t kShares = 64;
  std::vector<float> scratch(std::min<uint64_t>(kShares, rows.size()) *
                             columns);
#pragma omp parallel for if (matrix.size() >= kWorthThreads)
  for (uint64_t share = 0; share < kShares; ++share) {
    for (uint64_t i = share; i < rows.size(); i += kShares) {
      rows[i] = Describe(matrix.subspan(i * columns, columns), dealt,
                         std::span(scratch).subspan(share * columns, columns));
    }
  }
  SearchMatrix prepared;
  for (uint64_t i = 0; i < rows.size(); ++i) {
    prepared.bound += rows[i].larger_half;
    if (rows[i].finite) continue;
    return absl::InvalidArgumentError(absl::StrFormat(
        "row %d holds an infinity or a NaN; repair the weights first", i));
  }
  const std::vector<float> ordinary = Ordinary(matrix, columns, rows);
#pragma omp parallel for if (matrix.size() >= kWorthThreads)
  for (uint64_t i = 0; i < rows.size(); ++i) {
    const std::span<const float> values = matrix.subspan(i * columns, columns);
    CutOutliers(rows[i], values, ordinary);
    rows[i].variance = Variance(rows[i], values);
  }
  const std::vector<Line> lines = Split(rows);
  if (lines.size() > kMaxPitch) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%d rows are too many to search; pass a sample of at most %d",
        rows.size(), kMaxPitch / 2));
  }
  for (const auto [row, scale] : lines) {
    prepared.spread += rows[row].variance * scale * scale;
  }
  prepared.spread = std::sqrt(prepared.spread);
  const uint64_t bands =
      (lines.size() + kColumnAlignment - 1) / kColumnAlignment;
  prepared.pitch = bands * kColumnAlignment;
  prepared.bytes.resize(columns * prepared.pitch);
#pragma omp parallel for if (matrix.size() >= kWorthThreads)
  for (uint64_t band = 0; band < bands; ++band) {
    const uint64_t end = std::min((band + 1) * kColumnAlignment, lines.size());
    for (uint64_t column = 0; column < columns; ++column) {
      for (uint64_t i = band * kColumnAlignment; i < end; ++i) {
        const auto [row, scale] = lines[i];
        const double value = rows[row].Clip(matrix[row * columns + column]);
        prepared.bytes[column * prepared.pitch + i] =
            static_cast<uint8_t>(std::lrint(value * scale));
      }
    }
  }
  return prepared;
}

double KeptMagnitude(std::span<const float> matrix,
                     std::span<const int64_t> order) {
  std::vector<double> kept(matrix.size() / order.size());
#pragma omp parallel for if (matrix.size() >= kWorthThreads)
  for (uint64_t row = 0; row < kept.size(); ++row) {
    const auto at = [&](uint64_t i) {
      return std::abs(matrix[row * order.size() + order[i]]);
    };
    double sum = 0;
    for (uint64_t i = 0; i < order.size(); i += 4) {
      const float a = at(i), b = at(i + 1), c = at(i + 2), d = at(i + 3);
      sum += double{std::max(std::max(a, b), std::min(c, d))} +
             double{std::max(std::max(c, d), std::min(a, b))};
    }
    kept[row] = sum;
  }
  return std::accumulate(kept.begin(), kept.end(), 0.0);
}

}  // namespace gpumemd::sparsity::internal
