#include "client/worker/resume/slices.h"

#include <algorithm>
#include <utility>

namespace gpumemd {
namespace {

using Kind = Slice::Kind;

Slice Whole(const TensorSpec& spec, const Tensor& tensor, Kind kind) {
  return {.whole = spec,
          .count = tensor.bytes() / DTypeSize(spec.dtype),
          .data = tensor.data(),
          .kind = kind};
}

void Add(std::vector<Slice>& slices, const char* prefix, Slice slice) {
  if (slice.count == 0 || slice.data == nullptr) return;
  slice.whole.name.insert(0, prefix);
  slices.push_back(std::move(slice));
}

// `weight` is the range that `parameter` trains.
void AddState(std::vector<Slice>& slices, const Slice& weight, Rule rule,
              const Parameter& parameter) {
  if (weight.count == 0) return;
  const auto array = [&](const StateArray& state) {
    Slice slice = weight;
    slice.whole.dtype = state.dtype;
    slice.data = state.data;
    slice.scales = state.scales;
    slice.bits = state.dtype == DType::kBool;
    return slice;
  };
  const auto scalar = [&](void* data, DType dtype) {
    Slice slice = array({data, dtype});
    slice.whole.shape = slice.whole.strides = {};
    slice.start = 0;
    slice.count = 1;
    if (slice.kind == Kind::kShard) slice.kind = Kind::kReplicated;
    return slice;
  };
  Add(slices, "masters/", array(parameter.master));
  Add(slices, "exp_avg/", array(parameter.first_moment));
  Add(slices, "exp_avg_sq/", array(parameter.second_moment));
  Add(slices, "masks/", array({parameter.mask, DType::kBool}));
  Add(slices, "step_counts/", scalar(parameter.step_count, DType::kInt64));
  if (rule != Rule::kNovoGrad) return;
  Add(slices, "gradient_norms/",
      scalar(parameter.gradient_norm, DType::kFloat32));
}

}  // namespace

std::vector<Slice> SlicesOf(const RunSpec& spec, const RunLayout& layout,
                            std::optional<size_t> slot) {
  std::vector<Slice> weights;
  weights.reserve(spec.weights.size());
  for (size_t i = 0; i < spec.weights.size(); ++i) {
    weights.push_back(
        Whole(spec.weights[i], layout.weights[i], Kind::kReplicated));
  }
  std::vector<bool> in_fragments(weights.size());
  for (const RunSpec::Shard& shard : spec.shards) {
    Slice& weight = weights[shard.weight];
    weight.kind = shard.start ? Kind::kShard : Kind::kPerRank;
    if (!shard.start) continue;
    weight.whole.shape = shard.whole_shape;
    weight.whole.strides = {};
    weight.start = *shard.start;
    uint64_t elements = 1;
    for (const int64_t size : shard.whole_shape) elements *= size;
    weight.count = std::min(weight.count, elements - weight.start);
  }
  for (const RunSpec::Optimizer& optimizer : spec.optimizers) {
    for (const size_t weight : optimizer.gathered) in_fragments[weight] = true;
  }

  std::vector<Slice> slices;
  for (size_t i = 0; i < weights.size(); ++i) {
    if (!in_fragments[i]) Add(slices, "weights/", weights[i]);
  }
  for (size_t i = 0; i < spec.optimizers.size(); ++i) {
    const RunSpec::Optimizer& optimizer = spec.optimizers[i];
    for (size_t j = 0; j < optimizer.parameters.size(); ++j) {
      const RunSpec::Trained& trained = optimizer.parameters[j];
      const Parameter& parameter = layout.optimizers[i].parameters[j];
      Slice range = weights[trained.weight];
      range.optimizer = i;
      range.parameter = j;
      if (trained.fragment) {
        range.start += trained.fragment->start;
        range.count = trained.fragment->size;
        range.data = parameter.weight;
        if (range.kind == Kind::kReplicated) range.kind = Kind::kShard;
      }
      if (in_fragments[trained.weight]) Add(slices, "weights/", range);
      AddState(slices, range, optimizer.rule, parameter);
    }
  }
  const std::vector<Tensor>& buffers =
      slot ? layout.shadows[*slot] : layout.buffers;
  for (size_t i = 0; i < buffers.size(); ++i) {
    Add(slices, "buffers/", Whole(spec.buffers[i], buffers[i], Kind::kPerRank));
  }
  return slices;
}

}  // namespace gpumemd
