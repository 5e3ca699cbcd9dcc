// The model's arithmetic, written once for CPU and GPU. `Device` gives
//   ForEach(count, body): calls body(i) for each i below count, in any order;
//   Multiply(product):    see Product.

#ifndef GPUMEMD_EXAMPLES_DEMO_LAYERS_H_
#define GPUMEMD_EXAMPLES_DEMO_LAYERS_H_

#include <cmath>
#include <cstdint>

#include "examples/demo/model.h"

#ifdef __CUDACC__
#define DEMO_PORTABLE __host__ __device__
#else
#define DEMO_PORTABLE
#endif

namespace demo {

struct Matrix {
  float* data;
  int64_t rows;
  int64_t columns;
  int64_t row_stride = columns;
  int64_t column_stride = 1;

  Matrix Transposed() const {
    return {data, columns, rows, column_stride, row_stride};
  }
  DEMO_PORTABLE float& operator()(int64_t row, int64_t column) const {
    return data[row * row_stride + column * column_stride];
  }
};

// out = left * right, where `out` is row-major.
struct Product {
  Matrix out;
  Matrix left;
  Matrix right;
};

// SplitMix64, so that a batch depends on its seed alone.
DEMO_PORTABLE inline uint64_t Random(uint64_t seed, uint64_t index) {
  uint64_t x = (seed * 1000003 + index + 1) * 0x9e3779b97f4a7c15;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

template <typename Device>
void InitializeWeights(const Memory& memory) {
  for (const Weight which : {kTable, kHiddenWeight, kOutputWeight}) {
    const WeightShape shape = kWeights[which];
    const float bound =
        which == kTable ? 1 : 1 / std::sqrt(static_cast<float>(shape.rows));
    float* weight = memory.weights[which];
    Device::ForEach(shape.rows * shape.columns, [=] DEMO_PORTABLE(int64_t i) {
      const auto bits =
          static_cast<float>(Random(~static_cast<uint64_t>(which), i) >> 40);
      weight[i] = bound * (bits / (1 << 23) - 1);
    });
  }
}

// Picks each row's place in the text: its context, one-hot, and its next byte.
template <typename Device>
void SampleBatch(const Memory& memory, uint64_t seed, Matrix one_hot,
                 float* targets) {
  const uint8_t* text = memory.text;
  const uint64_t places = memory.text_size - kContext;
  Device::ForEach(kBatch * kContext, [=] DEMO_PORTABLE(int64_t i) {
    const uint8_t* context = text + Random(seed, i / kContext) % places;
    for (int64_t byte = 0; byte < kVocabulary; ++byte) one_hot(i, byte) = 0;
    one_hot(i, context[i % kContext]) = 1;
    if (i % kContext == 0) targets[i / kContext] = context[kContext];
  });
}

template <typename Device>
void Linear(Matrix input, Matrix weight, const float* bias, bool rectify,
            Matrix output) {
  Device::Multiply({output, input, weight});
  Device::ForEach(output.rows * output.columns, [=] DEMO_PORTABLE(int64_t i) {
    const float value = output.data[i] + bias[i % output.columns];
    output.data[i] = rectify && value < 0 ? 0 : value;
  });
}

template <typename Device>
void LinearBackward(Matrix input, Matrix weight, Matrix d_output,
                    Matrix d_input, Matrix d_weight, float* d_bias) {
  Device::Multiply({d_weight, input.Transposed(), d_output});
  Device::Multiply({d_input, d_output, weight.Transposed()});
  Device::ForEach(d_output.columns, [=] DEMO_PORTABLE(int64_t column) {
    float sum = 0;
    for (int64_t row = 0; row < kBatch; ++row) sum += d_output(row, column);
    d_bias[column] = sum;
  });
}

// Writes the mean loss, and turns the logits into their gradients.
template <typename Device>
void CrossEntropy(Matrix logits, const float* targets, float* losses,
                  float* loss) {
  Device::ForEach(kBatch, [=] DEMO_PORTABLE(int64_t row) {
    float* x = &logits(row, 0);
    const auto target = static_cast<int>(targets[row]);
    float top = x[0];
    for (int i = 1; i < kVocabulary; ++i) top = x[i] > top ? x[i] : top;
    const float target_logit = x[target] - top;
    float total = 0;
    for (int i = 0; i < kVocabulary; ++i) total += x[i] = expf(x[i] - top);
    losses[row] = logf(total) - target_logit;
    for (int i = 0; i < kVocabulary; ++i) {
      x[i] = (x[i] / total - (i == target ? 1.0F : 0.0F)) / kBatch;
    }
  });
  Device::ForEach(1, [=] DEMO_PORTABLE(int64_t) {
    float sum = 0;
    for (int64_t row = 0; row < kBatch; ++row) sum += losses[row];
    *loss = sum / kBatch;
  });
}

template <typename Device>
void ForwardAndBackward(const Memory& memory, uint64_t seed) {
  float* unused = memory.scratch;
  const auto scratch = [&unused](int64_t rows, int64_t columns) {
    const Matrix matrix = {unused, rows, columns};
    unused += rows * columns;
    return matrix;
  };
  const Matrix one_hot = scratch(kBatch * kContext, kVocabulary);
  const Matrix input = scratch(kBatch, kInput);
  const Matrix d_input = scratch(kBatch, kInput);
  const Matrix hidden = scratch(kBatch, kHidden);
  const Matrix d_hidden = scratch(kBatch, kHidden);
  const Matrix logits = scratch(kBatch, kVocabulary);
  float* targets = scratch(kBatch, 1).data;
  float* losses = scratch(kBatch, 1).data;
  const auto weight = [&memory](Weight i) {
    return Matrix{memory.weights[i], kWeights[i].rows, kWeights[i].columns};
  };
  const auto gradient = [&memory](Weight i) {
    return Matrix{memory.gradients[i], kWeights[i].rows, kWeights[i].columns};
  };
  const auto per_byte = [](Matrix matrix) {
    return Matrix{matrix.data, kBatch * kContext, kEmbedding};
  };

  SampleBatch<Device>(memory, seed, one_hot, targets);
  Device::Multiply({per_byte(input), one_hot, weight(kTable)});
  Linear<Device>(input, weight(kHiddenWeight), weight(kHiddenBias).data,
                 /*rectify=*/true, hidden);
  Linear<Device>(hidden, weight(kOutputWeight), weight(kOutputBias).data,
                 /*rectify=*/false, logits);
  CrossEntropy<Device>(logits, targets, losses, memory.loss);

  LinearBackward<Device>(hidden, weight(kOutputWeight), logits, d_hidden,
                         gradient(kOutputWeight), gradient(kOutputBias).data);
  Device::ForEach(kBatch * kHidden, [=] DEMO_PORTABLE(int64_t i) {
    if (hidden.data[i] <= 0) d_hidden.data[i] = 0;
  });
  LinearBackward<Device>(input, weight(kHiddenWeight), d_hidden, d_input,
                         gradient(kHiddenWeight), gradient(kHiddenBias).data);
  Device::Multiply({gradient(kTable), one_hot.Transposed(), per_byte(d_input)});
}

}  // namespace demo

#endif  // GPUMEMD_EXAMPLES_DEMO_LAYERS_H_
