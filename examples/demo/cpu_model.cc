#include <algorithm>
#include <cstring>
#include <memory>

#include "examples/demo/layers.h"

namespace demo {
namespace {

struct Cpu {
  template <typename Body>
  static void ForEach(int64_t count, Body body) {
    for (int64_t i = 0; i < count; ++i) body(i);
  }

  // Either way round, the inner loop runs over consecutive memory.
  static void Multiply(const Product& product) {
    const auto& [out, left, right] = product;
    for (int64_t row = 0; row < out.rows; ++row) {
      float* sums = &out(row, 0);
      if (right.column_stride != 1) {
        for (int64_t column = 0; column < out.columns; ++column) {
          sums[column] = Dot(&left(row, 0), &right(0, column), left.columns);
        }
        continue;
      }
      std::fill_n(sums, out.columns, 0);
      for (int64_t k = 0; k < left.columns; ++k) {
        const float factor = left(row, k);
        if (factor != 0) AddScaled(sums, &right(k, 0), factor, out.columns);
      }
    }
  }

  // `size` is a multiple of 16.
  static float Dot(const float* a, const float* b, int64_t size) {
    float lanes[16] = {};
    for (int64_t i = 0; i < size; i += 16) {
#pragma omp simd
      for (int lane = 0; lane < 16; ++lane) {
        lanes[lane] += a[i + lane] * b[i + lane];
      }
    }
    float sum = 0;
    for (const float lane : lanes) sum += lane;
    return sum;
  }

  static void AddScaled(float* sums, const float* values, float factor,
                        int64_t size) {
#pragma omp simd
    for (int64_t i = 0; i < size; ++i) sums[i] += factor * values[i];
  }
};

class CpuModel final : public Model {
 public:
  absl::Status Initialize(const Memory& memory) override {
    InitializeWeights<Cpu>(memory);
    return absl::OkStatus();
  }

  absl::Status Backward(const Memory& memory, uint64_t seed) override {
    ForwardAndBackward<Cpu>(memory, seed);
    return absl::OkStatus();
  }

  absl::Status Copy(void* to, const void* from, uint64_t bytes) override {
    std::memcpy(to, from, bytes);
    return absl::OkStatus();
  }
};

}  // namespace

std::unique_ptr<Model> MakeCpuModel() { return std::make_unique<CpuModel>(); }

}  // namespace demo
