#include "client/worker/resume/spec_job.h"

#include <algorithm>
#include <numeric>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/memory/spec_text.h"
#include "client/worker/optimizer/describe.h"
#include "client/worker/optimizer/step_tables.h"
#include "platform/status_macros.h"
#include "platform/text.h"
#include "proto/validation.h"

namespace gpumemd::resume {
namespace {

constexpr const char* kRuleNames[] = {"Adam", "SGD", "LAMB", "NovoGrad",
                                      "Adagrad"};

uint64_t ElementsOf(const std::vector<int64_t>& shape) {
  return std::reduce(shape.begin(), shape.end(), uint64_t{1},
                     std::multiplies());
}

// Fills in the strides, too.
absl::StatusOr<uint64_t> SpanBytes(TensorSpec& spec) {
  std::vector<int64_t> strides;
  FillInStrides(spec, strides);
  spec.strides = std::move(strides);
  return TensorBytes(spec.name, static_cast<int32_t>(spec.dtype), spec.shape,
                     spec.strides);
}

absl::Status CheckIndex(const RunSpec& spec, size_t weight) {
  if (weight < spec.weights.size()) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("the job names weight ", weight, " of ", spec.weights.size(),
                   "; indices count from 0"));
}

absl::Status CheckTrainable(TensorSpec weight,
                            const RunSpec::Trained& trained) {
  ASSIGN_OR_RETURN(const uint64_t bytes, SpanBytes(weight));
  const char* fault = nullptr;
  if (!FloatTypeOf(weight.dtype) || !FloatTypeOf(trained.state_dtype)) {
    fault = " must be float32, float16 or bfloat16 to be trained";
  } else if (bytes != ElementsOf(weight.shape) * DTypeSize(weight.dtype)) {
    fault = " must have no gap or overlap in its strides, to be trained";
  }
  if (fault == nullptr) return absl::OkStatus();
  return absl::InvalidArgumentError(Quote(weight.name) + fault);
}

}  // namespace

absl::StatusOr<std::unique_ptr<SpecJob>> SpecJob::Create(
    const RunSpec& spec, Device device, const state::Table* stored,
    Stream stream) {
  std::unique_ptr<SpecJob> job(new SpecJob(spec, device));
  job->fixed_.settings = spec.settings;
  job->fixed_.settings.emplace_back("the number of optimizers",
                                    absl::StrCat(spec.optimizers.size()));
  ASSIGN_OR_RETURN(const auto backend, Backend::Create(device));
  RETURN_IF_ERROR(job->AddWeightsAndBuffers(*backend, stream));
  std::set<std::string> stored_names;
  for (const StateTensor& tensor :
       stored ? stored->tensors() : std::span<const StateTensor>()) {
    stored_names.insert(tensor.spec.name);
  }
  for (size_t i = 0; i < spec.optimizers.size(); ++i) {
    const RunSpec::Optimizer& optimizer = spec.optimizers[i];
    RETURN_IF_ERROR(CheckRule(optimizer.rule));
    if (optimizer.rule == Rule::kMuon) {
      return absl::InvalidArgumentError(
          "a RunSpec cannot describe Muon's matrices; list the state in a "
          "StateTable, and step a FusedOptimizer on it");
    }
    job->fixed_.settings.emplace_back(
        absl::StrCat("the rule of optimizer ", i),
        kRuleNames[static_cast<int>(optimizer.rule)]);
    job->members_.emplace_back();
    for (const RunSpec::Trained& trained : optimizer.parameters) {
      RETURN_IF_ERROR(job->AddMember(i, trained, *backend, stream));
      Member& member = job->members_[i].back();
      if (stored != nullptr) {
        member.trained.masked = stored_names.contains(member.mask.spec.name);
      }
    }
  }
  return job;
}

size_t SpecJob::Add(StateTensor tensor) {
  fixed_.tensors.push_back(std::move(tensor));
  return fixed_.tensors.size() - 1;
}

absl::StatusOr<Tensor> SpecJob::AllocateZeros(TensorSpec spec, Backend& backend,
                                              Stream stream) const {
  ASSIGN_OR_RETURN(const uint64_t bytes, SpanBytes(spec));
  ASSIGN_OR_RETURN(Scratch memory, backend.Allocate(bytes + 256));
  char* data = memory.get() + -reinterpret_cast<uintptr_t>(memory.get()) % 256;
  RETURN_IF_ERROR(backend.Zero(data, bytes, stream));
  const auto owner = std::make_shared<std::pair<Tensor::Mapped, Scratch>>(
      Tensor::Mapped{std::move(spec), device_, data, bytes}, std::move(memory));
  return Tensor({owner, &owner->first});
}

absl::Status SpecJob::AddWeightsAndBuffers(Backend& backend, Stream stream) {
  for (TensorSpec weight : spec_.weights) {
    weight.name.insert(0, "weights/");
    Add({.spec = std::move(weight), .frozen = true});
  }
  for (const RunSpec::Shard& shard : spec_.shards) {
    RETURN_IF_ERROR(CheckIndex(spec_, shard.weight));
    StateTensor& weight = fixed_.tensors[shard.weight];
    weight.per_rank = !shard.start;
    if (weight.per_rank) continue;
    const uint64_t whole = ElementsOf(shard.whole_shape);
    weight.slice = {shard.whole_shape,
                    {},
                    *shard.start,
                    std::min(ElementsOf(weight.spec.shape),
                             whole - std::min(whole, *shard.start))};
  }
  for (TensorSpec spec : spec_.buffers) {
    spec.name.insert(0, "buffers/");
    ASSIGN_OR_RETURN(Tensor buffer, AllocateZeros(spec, backend, stream));
    Add({std::move(spec), StateRole::kBuffer, buffer.data()});
    buffers_.push_back(std::move(buffer));
  }
  return absl::OkStatus();
}

absl::Status SpecJob::AddMember(size_t optimizer,
                                const RunSpec::Trained& trained,
                                Backend& backend, Stream stream) {
  RETURN_IF_ERROR(CheckIndex(spec_, trained.weight));
  const std::string& name = spec_.weights[trained.weight].name;
  RETURN_IF_ERROR(CheckTrainable(spec_.weights[trained.weight], trained));
  if (!std::exchange(fixed_.tensors[trained.weight].frozen, false)) {
    return absl::InvalidArgumentError(
        Quote(name) + " is trained twice; give it to one optimizer");
  }
  const StateTensor weight = fixed_.tensors[trained.weight];
  const uint64_t size =
      weight.slice ? weight.slice->count : ElementsOf(weight.spec.shape);
  const auto own = [&](const std::string& folder, DType dtype,
                       std::vector<int64_t> shape) {
    return StateTensor{.spec = {folder + name, dtype, std::move(shape)},
                       .role = StateRole::kOptimizerState,
                       .per_rank = weight.per_rank};
  };
  const auto array = [&](bool wanted, const std::string& folder, DType dtype) {
    Member::Array indices;
    if (!wanted) return indices;
    StateTensor tensor = own(folder, dtype, weight.spec.shape);
    tensor.spec.strides = weight.spec.strides;
    tensor.slice = weight.slice;
    if (trained.scaled_state && dtype != DType::kInt16) {
      const auto blocks = static_cast<int64_t>(
          (size + StateArray::kScaleBlock - 1) / StateArray::kScaleBlock);
      indices.scales = Add(own("scales/" + folder, DType::kFloat32, {blocks}));
      tensor.scales = "scales/" + tensor.spec.name;
    }
    indices.data = Add(std::move(tensor));
    return indices;
  };
  const Rule rule = spec_.optimizers[optimizer].rule;
  Member member = {
      .trained = trained,
      .size = size,
      .master =
          array(trained.master.has_value(), "masters/",
                trained.master == MasterKind::kRemainder ? DType::kInt16
                                                         : trained.state_dtype),
      .first_moment =
          array(rule == Rule::kSgd ? trained.momentum : HasFirstMoment(rule),
                "exp_avg/", trained.state_dtype),
      .second_moment =
          array(HasSecondMoment(rule), "exp_avg_sq/", trained.state_dtype),
      .step_count = Add(own("step_counts/", DType::kInt64, {})),
      .mask =
          own("masks/", DType::kUInt8, {static_cast<int64_t>((size + 7) / 8)})};
  if (rule == Rule::kNovoGrad) {
    member.gradient_norm = Add(own("gradient_norms/", DType::kFloat32, {}));
  }
  ASSIGN_OR_RETURN(Tensor mask,
                   AllocateZeros(member.mask.spec, backend, stream));
  member.mask.data = mask.data();
  member.mask.bits = true;
  member.mask.slice = weight.slice.value_or(
      StateSlice{weight.spec.shape, weight.spec.strides, 0, size});
  masks_.push_back(std::move(mask));
  fixed_.settings.emplace_back(
      absl::StrCat("parameter ", members_[optimizer].size(), " of optimizer ",
                   optimizer),
      absl::StrCat(name, " in group ", trained.group,
                   trained.master ? " with a master" : "",
                   member.first_moment.data ? "" : " without momentum"));
  members_[optimizer].push_back(std::move(member));
  return absl::OkStatus();
}

StateTable SpecJob::Table() const {
  StateTable table = fixed_;
  for (const std::vector<Member>& members : members_) {
    for (const Member& member : members) {
      if (member.trained.masked) table.tensors.push_back(member.mask);
    }
  }
  return table;
}

absl::Status SpecJob::MakeOptimizers(const Placement& placement,
                                     Stream stream) {
  // What an optimizer needs for as long as anyone holds it.
  std::vector<Tensor> memory = masks_;
  const auto address = [&](std::optional<size_t> index) -> void* {
    if (!index) return nullptr;
    return memory.emplace_back(placement.TensorAt(*index)).data();
  };
  const auto array = [&](const Member::Array& indices) {
    return StateArray{address(indices.data),
                      indices.data ? fixed_.tensors[*indices.data].spec.dtype
                                   : DType::kFloat32,
                      static_cast<float*>(address(indices.scales))};
  };
  for (size_t i = 0; i < members_.size(); ++i) {
    std::vector<Parameter> parameters;
    for (const Member& member : members_[i]) {
      const RunSpec::Trained& trained = member.trained;
      parameters.push_back({
          .dtype = spec_.weights[trained.weight].dtype,
          .gradient_dtype = trained.gradient_dtype,
          .size = member.size,
          .weight = address(trained.weight),
          .master = array(member.master),
          .master_kind = trained.master.value_or(MasterKind::kFollowing),
          .first_moment = array(member.first_moment),
          .second_moment = array(member.second_moment),
          .gradient_norm = static_cast<float*>(address(member.gradient_norm)),
          .step_count = static_cast<int64_t*>(address(member.step_count)),
          .mask = static_cast<uint8_t*>(member.mask.data),
          .masked = trained.masked,
          .group = trained.group,
          .replicas = trained.replicas,
      });
    }
    ASSIGN_OR_RETURN(FusedOptimizer made,
                     FusedOptimizer::Create(device_, spec_.optimizers[i].rule,
                                            parameters, stream));
    const auto owner =
        std::make_shared<std::pair<std::vector<Tensor>, FusedOptimizer>>(memory,
                                                                         made);
    optimizers_.emplace_back(
        std::shared_ptr<FusedOptimizer::Impl>(owner, &made.impl()));
  }
  return absl::OkStatus();
}

std::optional<StateTable> SpecJob::ChangedTable() {
  bool changed = false;
  for (size_t i = 0; i < optimizers_.size(); ++i) {
    const std::span parameters = optimizers_[i].parameters();
    for (size_t j = 0; j < parameters.size(); ++j) {
      const bool masked = parameters[j].masked;
      changed |= std::exchange(members_[i][j].trained.masked, masked) != masked;
    }
  }
  return changed ? std::optional(Table()) : std::nullopt;
}

}  // namespace gpumemd::resume
