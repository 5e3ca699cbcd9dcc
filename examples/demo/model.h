// A byte-level language model: it embeds the last 16 bytes, and one hidden
// layer predicts the next.

#ifndef GPUMEMD_EXAMPLES_DEMO_MODEL_H_
#define GPUMEMD_EXAMPLES_DEMO_MODEL_H_

#include <array>
#include <cstdint>
#include <memory>

#include "absl/status/status.h"

namespace demo {

inline constexpr int64_t kVocabulary = 256;
inline constexpr int64_t kContext = 16;
inline constexpr int64_t kEmbedding = 16;
inline constexpr int64_t kInput = kContext * kEmbedding;
inline constexpr int64_t kHidden = 384;
inline constexpr int64_t kBatch = 64;  // Per rank.

// A row-major matrix, with inputs along its rows.
struct WeightShape {
  const char* name;
  int64_t rows;
  int64_t columns;
  bool prunable;
};

enum Weight { kTable, kHiddenWeight, kHiddenBias, kOutputWeight, kOutputBias };
inline constexpr std::array<WeightShape, 5> kWeights = {{
    {"embedding", kVocabulary, kEmbedding, false},
    {"hidden.weight", kInput, kHidden, true},
    {"hidden.bias", 1, kHidden, false},
    {"output.weight", kHidden, kVocabulary, true},
    {"output.bias", 1, kVocabulary, false},
}};

inline constexpr int64_t kScratchFloats =
    kBatch *
    (kContext * kVocabulary + 2 * kInput + 2 * kHidden + kVocabulary + 2);

// All of it is on the model's device.
struct Memory {
  std::array<float*, kWeights.size()> weights;
  std::array<float*, kWeights.size()> gradients;
  float* loss;
  float* scratch;  // kScratchFloats.
  const uint8_t* text;
  int64_t text_size;  // More than kContext.
};

// Its work goes on the default stream, and gives the same bits on every run.
class Model {
 public:
  virtual ~Model() = default;

  virtual absl::Status Initialize(const Memory& memory) = 0;
  // Writes the loss and the gradients of the batch that `seed` picks.
  virtual absl::Status Backward(const Memory& memory, uint64_t seed) = 0;
  // To or from the device. Waits for it.
  virtual absl::Status Copy(void* to, const void* from, uint64_t bytes) = 0;
};

std::unique_ptr<Model> MakeCpuModel();
std::unique_ptr<Model> MakeGpuModel(int ordinal);

}  // namespace demo

#endif  // GPUMEMD_EXAMPLES_DEMO_MODEL_H_
