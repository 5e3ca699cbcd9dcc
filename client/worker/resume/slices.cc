#include "client/worker/resume/slices.h"

#include <algorithm>
#include <utility>

#include "client/worker/optimizer/describe.h"

namespace gpumemd {
namespace {

using Kind = Slice::Kind;

// Where a job's tensors lie.
struct Memory {
  std::vector<void*> weights;
  std::vector<void*> buffers;
  std::vector<std::vector<Parameter>> parameters;  // Of each optimizer.
};

std::vector<void*> DataOf(const std::vector<Tensor>& tensors) {
  std::vector<void*> data(tensors.size());
  std::ranges::transform(tensors, data.begin(), &Tensor::data);
  return data;
}

// From the first element in memory to the last.
uint64_t SpanOf(const TensorSpec& spec) {
  uint64_t elements = 1;
  for (const int64_t size : spec.shape) elements *= size;
  if (elements == 0 || spec.strides.size() != spec.shape.size())
    return elements;
  uint64_t span = 1;
  for (size_t i = 0; i < spec.shape.size(); ++i) {
    span += (spec.shape[i] - 1) * spec.strides[i];
  }
  return span;
}

Slice Whole(const TensorSpec& spec, void* data, Kind kind) {
  return {.whole = spec, .count = SpanOf(spec), .data = data, .kind = kind};
}

// As MapRun would lay it out, with `somewhere` for each array that it has.
Parameter Outline(Rule rule, const RunSpec::Trained& trained,
                  float* somewhere) {
  const auto array = [&](bool wanted, DType dtype) {
    return StateArray{wanted ? somewhere : nullptr, dtype,
                      trained.scaled_state ? somewhere : nullptr};
  };
  const DType dtype = trained.state_dtype;
  const bool remainder = trained.master == MasterKind::kRemainder;
  return {
      .weight = somewhere,
      .master =
          array(trained.master.has_value(), remainder ? DType::kInt16 : dtype),
      .first_moment = array(
          rule == Rule::kSgd ? trained.momentum : HasFirstMoment(rule), dtype),
      .second_moment = array(HasSecondMoment(rule), dtype),
      .gradient_norm = somewhere,
      .step_count = reinterpret_cast<int64_t*>(somewhere),
      .mask = reinterpret_cast<uint8_t*>(somewhere),
  };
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

std::vector<Slice> SlicesIn(const RunSpec& spec, const Memory& memory) {
  std::vector<Slice> weights;
  weights.reserve(spec.weights.size());
  for (size_t i = 0; i < spec.weights.size(); ++i) {
    weights.push_back(
        Whole(spec.weights[i], memory.weights[i], Kind::kReplicated));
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
      const Parameter& parameter = memory.parameters[i][j];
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
  for (size_t i = 0; i < spec.buffers.size(); ++i) {
    Add(slices, "buffers/",
        Whole(spec.buffers[i], memory.buffers[i], Kind::kPerRank));
  }
  return slices;
}

}  // namespace

std::vector<Slice> SlicesOf(const RunSpec& spec, const RunLayout& layout,
                            std::optional<size_t> slot) {
  Memory memory = {DataOf(layout.weights),
                   DataOf(slot ? layout.shadows[*slot] : layout.buffers)};
  for (const RunLayout::Optimizer& optimizer : layout.optimizers) {
    memory.parameters.push_back(optimizer.parameters);
  }
  return SlicesIn(spec, memory);
}

std::vector<Slice> SlicesOf(const RunSpec& spec) {
  alignas(int64_t) static float somewhere[2];
  Memory memory = {std::vector<void*>(spec.weights.size(), somewhere),
                   std::vector<void*>(spec.buffers.size(), somewhere)};
  for (const RunSpec::Optimizer& optimizer : spec.optimizers) {
    std::vector<Parameter>& parameters = memory.parameters.emplace_back();
    for (const RunSpec::Trained& trained : optimizer.parameters) {
      parameters.push_back(Outline(optimizer.rule, trained, somewhere));
    }
  }
  return SlicesIn(spec, memory);
}

}  // namespace gpumemd
