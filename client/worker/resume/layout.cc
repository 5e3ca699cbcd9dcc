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
static_assert(sizeof(Control) == 72 && sizeof(kernels::TensorDecision) == 72);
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
  size_t Like(const std::string& prefix, TensorSpec spec,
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
                                                  : trained.state_dtype;
}

struct OptimizerIndices {
  struct State {
    std::optional<size_t> data, scales;
    DType dtype = DType::kFloat32;
  };
  struct Trained {
    size_t gradient, mask;
    State master, first_moment, second_moment;
    uint64_t elements;
  };
  std::vector<Trained> trained;
  size_t step_counts, gradient_norms, next_masks, decisions, done;
};

TensorSpec TrainedPart(const RunSpec& spec, const RunSpec::Trained& trained) {
  const TensorSpec& weight = spec.weights[trained.weight];
  if (!trained.fragment) return weight;
  return {absl::StrCat(weight.name, "@", trained.fragment->start),
          weight.dtype,
          {static_cast<int64_t>(trained.fragment->size)}};
}

OptimizerIndices AskForOptimizer(const RunSpec& spec, size_t index,
                                 Request& request) {
  const Rule rule = spec.optimizers[index].rule;
  OptimizerIndices indices;
  uint64_t tiles = 0;
  uint64_t mask_bytes = 0;
  for (const RunSpec::Trained& trained : spec.optimizers[index].parameters) {
    const TensorSpec weight = TrainedPart(spec, trained);
    const uint64_t elements = *DenseElements(weight);
    const auto state = [&](bool wanted, const std::string& prefix,
                           DType dtype) {
      OptimizerIndices::State array = {.dtype = dtype};
      if (wanted) array.data = request.Like(prefix, weight, dtype);
      if (wanted && trained.scaled_state) {
        const uint64_t blocks =
            (elements + StateArray::kScaleBlock - 1) / StateArray::kScaleBlock;
        array.scales = request.Like(
            "scales/" + prefix,
            {weight.name, DType::kFloat32, {static_cast<int64_t>(blocks)}});
      }
      return array;
    };
    tiles += TilesOf(elements);
    mask_bytes += UnpaddedMaskBytes(elements);
    indices.trained.push_back({
        .gradient = request.Like("gradients/", weight, trained.gradient_dtype),
        .mask =
            request.Bytes("masks/" + weight.name, UnpaddedMaskBytes(elements)),
        .master =
            state(trained.master.has_value(), "masters/", MasterDType(trained)),
        .first_moment =
            state(rule == Rule::kSgd ? trained.momentum : HasFirstMoment(rule),
                  "exp_avg/", trained.state_dtype),
        .second_moment =
            state(HasSecondMoment(rule), "exp_avg_sq/", trained.state_dtype),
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

absl::Status CheckIndex(const RunSpec& spec, size_t weight) {
  if (weight < spec.weights.size()) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("the job names weight ", weight, " of ", spec.weights.size(),
                   "; indices count from 0"));
}

// `end` is that of what has been listed of the weight so far.
absl::Status CheckTrained(const TensorSpec& weight,
                          const RunSpec::Trained& trained,
                          std::optional<uint64_t>& end) {
  if (!FloatTypeOf(weight.dtype) || !FloatTypeOf(trained.state_dtype) ||
      !FloatTypeOf(trained.gradient_dtype.value_or(weight.dtype))) {
    return Refuse(weight.name,
                  "must be float32, float16 or bfloat16 to be trained");
  }
  const MasterKind master = trained.master.value_or(MasterKind::kLeading);
  if (master < MasterKind::kFollowing || master > MasterKind::kRemainder) {
    return Refuse(weight.name, "has an unknown kind of master");
  }
  if (master != MasterKind::kLeading && weight.dtype == DType::kFloat32) {
    return Refuse(weight.name, "is float32, so it takes no master");
  }
  const std::optional<uint64_t> elements = DenseElements(weight);
  if (!elements) {
    return Refuse(weight.name,
                  "must have a valid shape, with no gap or overlap in its "
                  "strides, to be trained");
  }
  const auto [start, size] =
      trained.fragment.value_or(RunSpec::Range{0, *elements});
  if (end && (!trained.fragment || start < *end)) {
    return Refuse(weight.name, "is trained twice; give it to one optimizer");
  }
  if (start > *elements || size > *elements - start) {
    return Refuse(weight.name, "has a fragment that goes past its end");
  }
  end = start + size;
  return absl::OkStatus();
}

absl::Status CheckShard(const TensorSpec& weight, const RunSpec::Shard& shard) {
  const auto whole = DenseElements({.shape = shard.whole_shape});
  if (whole && DenseElements(weight) && shard.start.value_or(0) <= *whole) {
    return absl::OkStatus();
  }
  return Refuse(weight.name,
                "does not fit in the tensor that it is a shard of");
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
  std::vector<std::optional<uint64_t>> ends(spec.weights.size());
  for (const auto& optimizer : spec.optimizers) {
    RETURN_IF_ERROR(CheckRule(optimizer.rule));
    for (const RunSpec::Trained& trained : optimizer.parameters) {
      RETURN_IF_ERROR(CheckIndex(spec, trained.weight));
      RETURN_IF_ERROR(CheckTrained(spec.weights[trained.weight], trained,
                                   ends[trained.weight]));
    }
    for (const size_t weight : optimizer.gathered) {
      RETURN_IF_ERROR(CheckIndex(spec, weight));
    }
  }
  for (const RunSpec::Shard& shard : spec.shards) {
    RETURN_IF_ERROR(CheckIndex(spec, shard.weight));
    RETURN_IF_ERROR(CheckShard(spec.weights[shard.weight], shard));
  }
  return absl::OkStatus();
}

absl::StatusOr<RunLayout> MapRun(Pool& pool, const RunSpec& spec,
                                 std::optional<uint64_t> manifest_bytes) {
  if (!manifest_bytes) {
    ASSIGN_OR_RETURN(const Tensor stored, pool.FindTensor(kManifestTensor));
    manifest_bytes = stored.bytes();
  }
  Request request;
  const size_t control =
      request.Bytes(std::string(kControlTensor), sizeof(Control));
  const size_t manifest =
      request.Bytes(std::string(kManifestTensor), *manifest_bytes);
  const size_t log = request.Bytes(
      "run/log", uint64_t{kernels::kLogWriters} * sizeof(kernels::LogWriter));
  const size_t records = request.Bytes(RecordTensor(0), RecordCapacity(spec));
  request.Bytes(RecordTensor(1), RecordCapacity(spec));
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
    const auto state = [&tensors](const OptimizerIndices::State& array) {
      return StateArray{
          array.data ? tensors[*array.data].data() : nullptr, array.dtype,
          array.scales ? As<float>(tensors[*array.scales]) : nullptr};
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
          .weight = As<char>(weight) +
                    (trained.fragment ? trained.fragment->start : 0) *
                        DTypeSize(weight.spec().dtype),
          .gradient = layout.gradients.back().data(),
          .master = state(at.trained[j].master),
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
      next_mask += UnpaddedMaskBytes(at.trained[j].elements);
    }
  }
  return layout;
}

}  // namespace gpumemd
