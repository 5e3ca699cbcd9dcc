#include "client/worker/resume/layout.h"

#include <algorithm>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/worker/optimizer/describe.h"
#include "client/worker/resume/record.h"
#include "platform/status_macros.h"
#include "platform/text.h"

namespace gpumemd {
namespace {

// The sizes are part of the stored format.
static_assert(sizeof(Control) == 48 && sizeof(kernels::TensorDecision) == 72);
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
  return absl::InvalidArgumentError(absl::StrCat(Quote(name), " ", why));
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

DType MasterDType(const RunSpec::Trained& trained) {
  return trained.master == MasterKind::kRemainder ? DType::kInt16
                                                  : DType::kFloat32;
}

struct OptimizerIndices {
  struct Trained {
    size_t gradient, mask;
    std::optional<size_t> master, first_moment, second_moment;
    uint64_t elements;
  };
  std::vector<Trained> trained;
  size_t step_counts, gradient_norms, next_masks, decisions, done;
};

OptimizerIndices AskForOptimizer(const RunSpec& spec, size_t index,
                                 Request& request) {
  const Rule rule = spec.optimizers[index].rule;
  OptimizerIndices indices;
  uint64_t tiles = 0;
  uint64_t mask_bytes = 0;
  for (const RunSpec::Trained& trained : spec.optimizers[index].parameters) {
    const TensorSpec& weight = spec.weights[trained.weight];
    const uint64_t elements = *DenseElements(weight);
    const auto state = [&](bool wanted, const char* prefix) {
      return wanted
                 ? std::optional(request.Like(prefix, weight, DType::kFloat32))
                 : std::nullopt;
    };
    tiles += TilesOf(elements);
    mask_bytes += MaskBytes(elements);
    indices.trained.push_back({
        .gradient = request.Like("gradients/", weight, trained.gradient_dtype),
        .mask = request.Bytes("masks/" + weight.name, MaskBytes(elements)),
        .master = trained.master
                      ? std::optional(request.Like("masters/", weight,
                                                   MasterDType(trained)))
                      : std::nullopt,
        .first_moment =
            state(rule == Rule::kSgd ? trained.momentum : HasFirstMoment(rule),
                  "exp_avg/"),
        .second_moment = state(HasSecondMoment(rule), "exp_avg_sq/"),
        .elements = elements,
    });
  }
  const std::string number = absl::StrCat(index);
  const auto count = static_cast<int64_t>(indices.trained.size());
  indices.step_counts =
      request.Like("step_counts/", {number, DType::kInt64, {count}});
  indices.gradient_norms =
      request.Like("gradient_norms/", {number, DType::kFloat32, {count}});
  indices.next_masks = request.Bytes("run/next_masks/" + number, mask_bytes);
  indices.decisions = request.Bytes("run/decisions/" + number,
                                    count * sizeof(kernels::TensorDecision));
  indices.done = request.Bytes("run/done/" + number, tiles);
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
    RETURN_IF_ERROR(CheckRule(optimizer.rule));
    for (const RunSpec::Trained& trained : optimizer.parameters) {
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
      if (!FloatTypeOf(weight.dtype) ||
          !FloatTypeOf(trained.gradient_dtype.value_or(weight.dtype))) {
        return Refuse(weight.name,
                      "must be float32, float16 or bfloat16 to be trained");
      }
      if (trained.master && weight.dtype == DType::kFloat32) {
        return Refuse(weight.name, "is float32, so it takes no master");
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
    optimizer.rule = spec.optimizers[i].rule;
    const auto state = [&tensors](std::optional<size_t> index) {
      return StateArray{index ? tensors[*index].data() : nullptr};
    };
    auto* next_mask = As<uint8_t>(tensors[at.next_masks]);
    for (size_t j = 0; j < at.trained.size(); ++j) {
      const RunSpec::Trained& trained = spec.optimizers[i].parameters[j];
      const Tensor& weight = layout.weights[trained.weight];
      layout.gradients.push_back(tensors[at.trained[j].gradient]);
      optimizer.parameters.push_back({
          .dtype = weight.spec().dtype,
          .gradient_dtype = trained.gradient_dtype,
          .size = at.trained[j].elements,
          .weight = weight.data(),
          .gradient = layout.gradients.back().data(),
          .master = {state(at.trained[j].master).data, MasterDType(trained)},
          .master_kind = trained.master.value_or(MasterKind::kFollowing),
          .first_moment = state(at.trained[j].first_moment),
          .second_moment = state(at.trained[j].second_moment),
          .gradient_norm = As<float>(tensors[at.gradient_norms]) + j,
          .step_count = As<int64_t>(tensors[at.step_counts]) + j,
          .mask = As<uint8_t>(tensors[at.trained[j].mask]),
          .masked = trained.masked,
          .group = trained.group,
          .replicas = trained.replicas,
      });
      optimizer.next_masks.push_back(next_mask);
      next_mask += MaskBytes(at.trained[j].elements);
    }
  }
  return layout;
}

}  // namespace gpumemd
