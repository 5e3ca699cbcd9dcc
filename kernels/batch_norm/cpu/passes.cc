// The tensor is a matrix of `outer` rows. A task takes a strip of its columns
// over some rows, so one vectorised loop serves every layout.

#include <algorithm>
#include <cstdint>
#include <memory>

#include "absl/status/status.h"
#include "kernels/batch_norm/batch_norm.h"
#include "kernels/batch_norm/formulas.h"

#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)
#define GPUMEMD_WIDE_VECTORS __attribute__((target_clones("avx2", "default")))
#else
#define GPUMEMD_WIDE_VECTORS
#endif

namespace gpumemd::kernels::batch_norm {
namespace {

constexpr int64_t kStrip = 512;
constexpr int64_t kTaskElements = 1 << 15;
// Rounding errors in a float32 mean grow with the number of its terms.
constexpr int64_t kTaskPieces = 256;
constexpr int64_t kMostPartials = 1 << 18;

// Either whole planes of some channels, or one channel's long planes in pieces.
struct Task {
  int64_t part;
  int64_t first_channel;
  int64_t channels;
  int64_t columns_per_channel;  // Of the strip.
  int64_t first_piece;
  int64_t end_piece;
};

class Division {
 public:
  explicit Division(const Shape& shape)
      : shape_(shape),
        columns_(std::clamp<int64_t>(shape.inner, 1, kStrip)),
        channels_(std::min(kStrip / columns_, shape.channels)),
        pieces_per_row_(CeilDivide(shape.inner, kStrip)),
        pieces_(shape.outer * pieces_per_row_),
        parts_(std::clamp<int64_t>(
            pieces_ /
                std::min(kTaskPieces, kTaskElements / channels_ / columns_),
            1, CeilDivide(kMostPartials, shape.channels))) {}

  int64_t parts() const { return parts_; }

  template <typename Body>
  void ForTasks(Body body) const {
    const int64_t strips = CeilDivide(shape_.channels, channels_);
    const bool large =
        shape_.outer * shape_.channels * shape_.inner > 2 * kTaskElements;
#pragma omp parallel for if (large)
    for (int64_t i = 0; i < strips * parts_; ++i) {
      const int64_t part = i / strips;
      const int64_t first = i % strips * channels_;
      body(Task{part, first, std::min(channels_, shape_.channels - first),
                columns_, pieces_ * part / parts_,
                pieces_ * (part + 1) / parts_});
    }
  }

  struct Piece {
    int64_t at;
    int64_t size;
  };
  Piece Locate(const Task& task, int64_t piece) const {
    const int64_t row = piece / pieces_per_row_;
    const int64_t start = piece % pieces_per_row_ * kStrip;
    return {(row * shape_.channels + task.first_channel) * shape_.inner + start,
            task.channels * std::min(kStrip, shape_.inner - start)};
  }

 private:
  Shape shape_;
  int64_t columns_;
  int64_t channels_;
  int64_t pieces_per_row_;
  int64_t pieces_;
  int64_t parts_;
};

using Piece = Division::Piece;

// The piece as floats: in place, or widened into `buffer`.
GPUMEMD_PORTABLE const float* Read(const void* tensor, FloatType type,
                                   Piece piece, float* buffer) {
  if (type == FloatType::kFloat32) {
    return static_cast<const float*>(tensor) + piece.at;
  }
  const uint16_t* bits = static_cast<const uint16_t*>(tensor) + piece.at;
  if (type == FloatType::kBFloat16) {
    for (int i = 0; i < piece.size; ++i) buffer[i] = BFloat16::Widen(bits[i]);
  } else {
    for (int i = 0; i < piece.size; ++i) buffer[i] = Float16::Widen(bits[i]);
  }
  return buffer;
}

GPUMEMD_PORTABLE void Write(const float* values, void* tensor, FloatType type,
                            Piece piece) {
  if (type == FloatType::kFloat32) {
    std::copy_n(values, piece.size, static_cast<float*>(tensor) + piece.at);
    return;
  }
  uint16_t* bits = static_cast<uint16_t*>(tensor) + piece.at;
  if (type == FloatType::kBFloat16) {
    for (int i = 0; i < piece.size; ++i) bits[i] = BFloat16::Narrow(values[i]);
  } else {
    for (int i = 0; i < piece.size; ++i) bits[i] = Float16::Narrow(values[i]);
  }
}

GPUMEMD_PORTABLE const float* ReadGradient(const Backward& pass, Piece piece,
                                           float* buffer) {
  const float* g = Read(pass.output_gradient, pass.shape.type, piece, buffer);
  if (pass.relu_output == nullptr) return g;
  float widened[kStrip];
  const float* y = Read(pass.relu_output, pass.shape.type, piece, widened);
  for (int i = 0; i < piece.size; ++i) buffer[i] = ThroughRelu(g[i], y[i]);
  return buffer;
}

// Calls visit(channel, first column, end column) for the strip's channels.
template <typename Visit>
GPUMEMD_PORTABLE void ForChannels(const Task& task, Visit visit) {
  for (int64_t i = 0; i < task.channels; ++i) {
    visit(task.first_channel + i, i * task.columns_per_channel,
          (i + 1) * task.columns_per_channel);
  }
}

// The coefficients of each of the strip's columns.
struct StripCoefficients {
  StripCoefficients(const Task& task, const Coefficients* of_channel) {
    ForChannels(task, [&](int64_t channel, int64_t first, int64_t end) {
      const Coefficients k = of_channel[channel];
      for (int64_t i = first; i < end; ++i) {
        mean[i] = k.mean;
        scale[i] = k.scale;
        shift[i] = k.shift;
        slope[i] = k.slope;
      }
    });
  }
  Coefficients operator[](int i) const {
    return {mean[i], scale[i], shift[i], slope[i]};
  }

  float mean[kStrip], scale[kStrip], shift[kStrip], slope[kStrip];
};

GPUMEMD_WIDE_VECTORS void MeasureTask(const Forward& pass,
                                      const Division& division,
                                      const Task& task) {
  float count[kStrip] = {}, mean[kStrip] = {}, squares[kStrip] = {};
  float widened[kStrip];
  for (int64_t nth = task.first_piece; nth < task.end_piece; ++nth) {
    const Piece piece = division.Locate(task, nth);
    const float* x = Read(pass.input, pass.shape.type, piece, widened);
    for (int i = 0; i < piece.size; ++i) {
      Observe(x[i], 1 / ++count[i], mean[i], squares[i]);
    }
  }
  ForChannels(task, [&](int64_t channel, int64_t first, int64_t end) {
    MomentsAbout sum = {mean[first]};
    for (int64_t i = first; i < end; ++i) {
      sum.Add({count[i], mean[i], squares[i]});
    }
    const Moments total = sum.Total();
    pass.partials[channel * division.parts() + task.part] = {
        static_cast<float>(total.count), static_cast<float>(total.mean),
        static_cast<float>(total.squared_deviations)};
  });
}

GPUMEMD_WIDE_VECTORS void NormalizeTask(const Forward& pass,
                                        const Division& division,
                                        const Task& task) {
  const StripCoefficients k(task, pass.coefficients);
  float y[kStrip], widened[kStrip];
  for (int64_t nth = task.first_piece; nth < task.end_piece; ++nth) {
    const Piece piece = division.Locate(task, nth);
    const float* x = Read(pass.input, pass.shape.type, piece, widened);
    for (int i = 0; i < piece.size; ++i) y[i] = Normalized(x[i], k[i]);
    if (pass.residual != nullptr) {
      const float* z = Read(pass.residual, pass.shape.type, piece, widened);
      for (int i = 0; i < piece.size; ++i) y[i] += z[i];
    }
    if (pass.relu) {
      for (int i = 0; i < piece.size; ++i) y[i] = Relu(y[i]);
    }
    Write(y, pass.output, pass.shape.type, piece);
  }
}

GPUMEMD_WIDE_VECTORS void SumTask(const Backward& pass,
                                  const Division& division, const Task& task) {
  float mean[kStrip], plain[kStrip] = {}, centred[kStrip] = {};
  ForChannels(task, [&](int64_t channel, int64_t first, int64_t end) {
    std::fill(mean + first, mean + end, pass.saved[channel].mean);
  });
  float widened[kStrip], gradient[kStrip];
  for (int64_t nth = task.first_piece; nth < task.end_piece; ++nth) {
    const Piece piece = division.Locate(task, nth);
    const float* x = Read(pass.input, pass.shape.type, piece, widened);
    const float* g = ReadGradient(pass, piece, gradient);
    for (int i = 0; i < piece.size; ++i) {
      plain[i] += g[i];
      centred[i] += g[i] * (x[i] - mean[i]);
    }
  }
  ForChannels(task, [&](int64_t channel, int64_t first, int64_t end) {
    GradientSums sums = {};
    for (int64_t i = first; i < end; ++i) {
      sums = {sums.plain + plain[i], sums.centred + centred[i]};
    }
    pass.partials[channel * division.parts() + task.part] = {
        0, static_cast<float>(sums.plain), static_cast<float>(sums.centred)};
  });
}

GPUMEMD_WIDE_VECTORS void PropagateTask(const Backward& pass,
                                        const Division& division,
                                        const Task& task) {
  const StripCoefficients k(task, pass.coefficients);
  float dx[kStrip], widened[kStrip], gradient[kStrip];
  for (int64_t nth = task.first_piece; nth < task.end_piece; ++nth) {
    const Piece piece = division.Locate(task, nth);
    const float* g = ReadGradient(pass, piece, gradient);
    if (pass.residual_gradient != nullptr) {
      Write(g, pass.residual_gradient, pass.shape.type, piece);
    }
    if (pass.input_gradient == nullptr) continue;
    const float* x = Read(pass.input, pass.shape.type, piece, widened);
    for (int i = 0; i < piece.size; ++i) {
      dx[i] = InputGradient(g[i], x[i], k[i]);
    }
    Write(dx, pass.input_gradient, pass.shape.type, piece);
  }
}

template <typename Pass>
absl::Status Map(const Pass& pass,
                 void (*run)(const Pass&, const Division&, const Task&)) {
  if (NeedsCoefficients(pass)) {
    for (int64_t i = 0; i < pass.shape.channels; ++i) MakeCoefficients(pass, i);
  }
  const Division division(pass.shape);
  division.ForTasks([&](const Task& task) { run(pass, division, task); });
  return absl::OkStatus();
}

class CpuKernels final : public Kernels {
 public:
  int64_t PartialsPerChannel(const Shape& shape) const override {
    return Division(shape).parts();
  }

  absl::Status Measure(const Forward& pass, CUstream_st*) const override {
    if (pass.batches != nullptr) ++*pass.batches;
    const Division division(pass.shape);
    division.ForTasks(
        [&](const Task& task) { MeasureTask(pass, division, task); });
    const Partial* part = pass.partials;
    for (int64_t channel = 0; channel < pass.shape.channels; ++channel) {
      MomentsAbout sum = {part->first};
      for (int64_t i = 0; i < division.parts(); ++i, ++part) {
        sum.Add({part->count, part->first, part->second});
      }
      EndMeasure(pass, channel, ReadChannel(pass, channel), sum.Total());
    }
    return absl::OkStatus();
  }

  absl::Status Normalize(const Forward& pass, CUstream_st*) const override {
    return Map(pass, NormalizeTask);
  }

  absl::Status Sum(const Backward& pass, CUstream_st*) const override {
    const Division division(pass.shape);
    division.ForTasks([&](const Task& task) { SumTask(pass, division, task); });
    const Partial* part = pass.partials;
    for (int64_t channel = 0; channel < pass.shape.channels; ++channel) {
      GradientSums sums = {};
      for (int64_t i = 0; i < division.parts(); ++i, ++part) {
        sums = {sums.plain + part->first, sums.centred + part->second};
      }
      EndSum(pass, channel, sums);
    }
    return absl::OkStatus();
  }

  absl::Status Propagate(const Backward& pass, CUstream_st*) const override {
    return Map(pass, PropagateTask);
  }
};

}  // namespace

std::unique_ptr<Kernels> MakeCpuKernels() {
  return std::make_unique<CpuKernels>();
}

}  // namespace gpumemd::kernels::batch_norm
