#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>

#include "kernels/cpu/tile_math.h"
#include "kernels/matrix/matrix_kernels.h"

namespace gpumemd::kernels::matrix {
namespace {

// Below this many elements, waking a thread costs more than it saves.
constexpr uint64_t kLeastForThreads = 1 << 16;
// The side of a square whose transpose stays in the cache.
constexpr uint32_t kSide = 32;

}  // namespace

void Normalize(const Normalization& job) {
  constexpr uint32_t kParts = Normalization::kParts;
  const Batch& batch = job.matrices;
  const uint64_t size = uint64_t{batch.rows} * batch.columns;
  const uint64_t each =
      std::max<uint64_t>((size + kParts - 1) / kParts, kTileElements);
  const uint64_t parts = (size + each - 1) / each;
  for (uint32_t i = 0; i < batch.count; ++i) {
    float* values = static_cast<float*>(batch.data) + i * batch.stride;
#pragma omp parallel for if (size >= kLeastForThreads)
    for (uint64_t part = 0; part < parts; ++part) {
      const GradientSpan span = {.source = values + part * each,
                                 .size = std::min(each, size - part * each)};
      job.scratch[part] = cpu::SumSpan(span, 1).first;
    }
    const double norm =
        std::sqrt(std::accumulate(job.scratch, job.scratch + parts, 0.0));
    const double divisor = std::max<double>(norm, job.least_norm);
    const auto factor =
        static_cast<float>(divisor == 0 ? 0 : job.target / divisor);
#pragma omp parallel for if (size >= kLeastForThreads)
    for (uint64_t j = 0; j < size; ++j) values[j] *= factor;
  }
}

void Mirror(const Mirroring& job) {
  const Batch& batch = job.matrices;
  const uint32_t bands = (batch.rows + kSide - 1) / kSide;
  const uint64_t leading = batch.leading;
#pragma omp parallel for collapse(2) \
    schedule(static, 1) if (batch.count * batch.stride >= kLeastForThreads)
  for (uint32_t i = 0; i < batch.count; ++i) {
    for (uint32_t band = 0; band < bands; ++band) {
      float* values = static_cast<float*>(batch.data) + i * batch.stride;
      const uint32_t top = band * kSide;
      const uint32_t bottom = std::min(top + kSide, batch.rows);
      for (uint32_t row = top; row < bottom; ++row) {
        values[row * leading + row] += job.diagonal;
        if (job.addend == nullptr) continue;
        const auto* added = static_cast<const float*>(job.addend) +
                            i * batch.stride + row * leading;
        for (uint64_t column = 0; column <= row; ++column) {
          values[row * leading + column] += job.factor * added[column];
        }
      }
      for (uint32_t column = 0; column < bottom; ++column) {
        for (uint32_t row = std::max(top, column + 1); row < bottom; ++row) {
          values[column * leading + row] = values[row * leading + column];
        }
      }
    }
  }
}

}  // namespace gpumemd::kernels::matrix
