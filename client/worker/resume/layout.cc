#include "client/worker/resume/layout.h"

#include <algorithm>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "client/worker/resume/record.h"
#include "platform/status_macros.h"

namespace gpumemd {
namespace {

// The sizes are part of the stored format.
static_assert(sizeof(Control) == 48 && sizeof(kernels::TensorDecision) == 48);
static_assert(sizeof(kernels::LogWriter) == 49280);

// Empty unless the tensor fills a block of memory, in any order of dimensions.
std::optional<uint64_t> DenseElements(const TensorSpec& spec) {
  if (!spec.strides.empty() && spec.strides.size() != spec.shape.size()) {
    return std::nullopt;
  }
  std::vector<std::pair<int64_t, int64_t>> by_stride;
  int64_t elements = 1;
  for (size_t i = 0; i < spec.shape.size(); ++i) {
    if (spec.shape[i] < 0 ||
        __builtin_mul_overflow(elements, spec.shape[i], &elements)) {
      return std::nullopt;
    }
    if (!spec.strides.empty() && spec.shape[i] > 1) {
      by_stride.emplace_back(spec.strides[i], spec.shape[i]);
    }
  }
  if (elements == 0) return 0;
  std::ranges::sort(by_stride);
  int64_t expected = 1;
  for (const auto& [stride, size] : by_stride) {
    if (stride != expected) return std::nullopt;
    expected *= size;
  }
  return elements;
}

absl::Status Refuse(const std::string& name, const char* why) {
  return absl::InvalidArgumentError(
      absl::StrCat("\"", absl::Utf8SafeCEscape(name), "\" ", why));
}

// A list of tensors to ask for. Each call returns the new one's index.
class Request {
 public:
  size_t Like(const char* prefix, TensorSpec spec,
              std::optional<DType> dtype = std::nullopt) {
    spec.name.insert(0, prefix);
    spec.dtype = dtype.value_or(spec.dtype);
    specs_.push_back(std::move(spec));
    return specs_.size() - 1;
  }

  size_t Bytes(std::string name, uint64_t bytes) {
    specs_.push_back(
        {std::move(name), DType::kUInt8, {static_cast<int64_t>(bytes)}});
    return specs_.size() - 1;
  }

  // Returns the first one's index.
  size_t AllLike(const char* prefix, const std::vector<TensorSpec>& specs) {
    for (const TensorSpec& spec : specs) Like(prefix, spec);
    return specs_.size() - specs.size();
  }

  const std::vector<TensorSpec>& specs() const { return specs_; }

 private:
  std::vector<TensorSpec> specs_;
};

struct OptimizerIndices {
  struct Trained {
    size_t gradient, exp_avg, exp_avg_sq, mask;
    uint64_t elements;
  };
  std::vector<Trained> trained;
  size_t step_counts, decisions, done;
};

OptimizerIndices AskForOptimizer(const RunSpec& spec, size_t index,
                                 Request& request) {
  OptimizerIndices indices;
  uint64_t tiles = 0;
  for (const RunSpec::Trained& trained : spec.optimizers[index]) {
    const TensorSpec& weight = spec.weights[trained.weight];
    const uint64_t elements = *DenseElements(weight);
    tiles += TilesOf(elements);
    indices.trained.push_back({
        .gradient = request.Like("gradients/", weight),
        .exp_avg = request.Like("exp_avg/", weight, DType::kFloat32),
        .exp_avg_sq = request.Like("exp_avg_sq/", weight, DType::kFloat32),
        .mask = request.Bytes("masks/" + weight.name, (elements + 7) / 8),
        .elements = elements,
    });
  }
  const size_t count = indices.trained.size();
  indices.step_counts = request.Like(
      "step_counts/",
      {absl::StrCat(index), DType::kInt64, {static_cast<int64_t>(count)}});
  indices.decisions = request.Bytes(absl::StrCat("run/decisions/", index),
                                    count * sizeof(kernels::TensorDecision));
  indices.done = request.Bytes(absl::StrCat("run/done/", index), tiles);
  return indices;
}

template <typename T>
T* As(const Tensor& tensor) {
  return static_cast<T*>(tensor.data());
}

}  // namespace

absl::Status CheckRunSpec(const RunSpec& spec) {
  for (const auto* specs : {&spec.weights, &spec.buffers}) {
    std::set<std::string_view> names;
    for (const TensorSpec& tensor : *specs) {
      if (names.insert(tensor.name).second) continue;
      return Refuse(tensor.name, "is listed twice; give each tensor once");
    }
  }
  std::vector<bool> is_trained(spec.weights.size());
  for (const auto& optimizer : spec.optimizers) {
    for (const RunSpec::Trained& trained : optimizer) {
      if (trained.weight >= spec.weights.size()) {
        return absl::InvalidArgumentError(
            absl::StrCat("an optimizer names weight ", trained.weight, " of ",
                         spec.weights.size(), "; indices count from 0"));
      }
      const TensorSpec& weight = spec.weights[trained.weight];
      if (is_trained[trained.weight]) {
        return Refuse(weight.name,
                      "is trained twice; give it to one optimizer");
      }
      is_trained[trained.weight] = true;
      if (!FloatTypeOf(weight.dtype)) {
        return Refuse(weight.name,
                      "must be float32, float16 or bfloat16 to be trained");
      }
      if (!DenseElements(weight)) {
        return Refuse(weight.name,
                      "must have a valid shape, with no gap or overlap in its "
                      "strides, to be trained");
      }
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<RunLayout> MapRun(Pool& pool, const RunSpec& spec,
                                 uint64_t manifest_bytes) {
  Request request;
  const size_t control =
      request.Bytes(std::string(kControlTensor), sizeof(Control));
  const size_t manifest =
      request.Bytes(std::string(kManifestTensor), manifest_bytes);
  const size_t log = request.Bytes(
      "run/log", uint64_t{kernels::kLogWriters} * sizeof(kernels::LogWriter));
  const size_t records = request.Bytes("run/record/0", RecordCapacity(spec));
  request.Bytes("run/record/1", RecordCapacity(spec));
  const size_t weights = request.AllLike("weights/", spec.weights);
  const size_t buffers = request.AllLike("buffers/", spec.buffers);
  const size_t shadows[] = {request.AllLike("run/shadow/0/", spec.buffers),
                            request.AllLike("run/shadow/1/", spec.buffers)};
  std::vector<OptimizerIndices> optimizers;
  optimizers.reserve(spec.optimizers.size());
  for (size_t i = 0; i < spec.optimizers.size(); ++i) {
    optimizers.push_back(AskForOptimizer(spec, i, request));
  }

  ASSIGN_OR_RETURN(const std::vector<Tensor> tensors,
                   pool.GetOrCreateTensors(request.specs()));
  const auto slice = [&tensors](size_t first, size_t count) {
    return std::vector<Tensor>(tensors.data() + first,
                               tensors.data() + first + count);
  };
  RunLayout layout = {
      .control = As<Control>(tensors[control]),
      .manifest = tensors[manifest].data(),
      .weights = slice(weights, spec.weights.size()),
      .buffers = slice(buffers, spec.buffers.size()),
      .records = slice(records, 2),
      .shadows = {slice(shadows[0], spec.buffers.size()),
                  slice(shadows[1], spec.buffers.size())},
  };
  for (uint32_t i = 0; i < optimizers.size(); ++i) {
    const OptimizerIndices& at = optimizers[i];
    RunLayout::Optimizer& optimizer = layout.optimizers.emplace_back();
    optimizer.journal = {As<kernels::TensorDecision>(tensors[at.decisions]),
                         {.writers = As<kernels::LogWriter>(tensors[log]),
                          .done = As<uint8_t>(tensors[at.done]),
                          .owner = i}};
    for (size_t j = 0; j < at.trained.size(); ++j) {
      const RunSpec::Trained& trained = spec.optimizers[i][j];
      const Tensor& weight = layout.weights[trained.weight];
      layout.gradients.push_back(tensors[at.trained[j].gradient]);
      optimizer.parameters.push_back({
          .dtype = weight.spec().dtype,
          .size = at.trained[j].elements,
          .weight = weight.data(),
          .gradient = layout.gradients.back().data(),
          .exp_avg = As<float>(tensors[at.trained[j].exp_avg]),
          .exp_avg_sq = As<float>(tensors[at.trained[j].exp_avg_sq]),
          .step_count = As<int64_t>(tensors[at.step_counts]) + j,
          .mask = As<uint8_t>(tensors[at.trained[j].mask]),
          .masked = trained.masked,
          .group = trained.group,
      });
    }
  }
  return layout;
}

}  // namespace gpumemd
