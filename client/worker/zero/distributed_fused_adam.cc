#include "gpumemd/distributed_fused_adam.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "client/worker/optimizer/fused_optimizer_impl.h"
#include "client/worker/zero/durable.h"
#include "client/worker/zero/gradient_exchange.h"
#include "client/worker/zero/rank.h"
#include "client/worker/zero/shard_state.h"
#include "platform/status_macros.h"

namespace gpumemd {
namespace {

using zero::Bucket;
using zero::Copy;
using zero::Element;
using zero::Fragment;
using zero::Transfers;

// What must be the same on all ranks, or their collectives would not match.
std::string Signature(std::span<const ShardedParameter> parameters,
                      const ShardingOptions& options) {
  std::string text =
      absl::StrCat(options.bucket_bytes, " ", options.pipeline_size, " ",
                   options.average_gradients, options.contiguous_gradients,
                   options.contiguous_parameters, options.scaled_states,
                   static_cast<int>(options.masters),
                   options.replicas.has_value() ? options.replicas->size() : 0);
  for (const ShardedParameter& of : parameters) {
    absl::StrAppend(&text, " ", of.size, of.starts_bucket ? "|" : ":");
    for (const DType dtype : {of.dtype, of.state_dtype, of.gradient_sync_dtype,
                              of.parameter_sync_dtype}) {
      absl::StrAppend(&text, static_cast<int>(dtype));
    }
  }
  return text;
}

absl::Status Agree(const Communicator& ranks, const std::string& description) {
  ASSIGN_OR_RETURN(const auto all, ranks.AllGatherBytes(description));
  const auto other = std::ranges::find_if(
      all, [&](const std::string& theirs) { return theirs != description; });
  if (other == all.end()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "ranks ", ranks.rank(), " and ", other - all.begin(),
      " differ in their parameters or sharding options; give every rank the "
      "same ones, in the same order"));
}

}  // namespace

struct DistributedFusedAdam::Impl {
  explicit Impl(zero::Rank given)
      : rank(std::move(given)), gradients(rank), state(rank) {}
  // The side stream may still be writing to the caller's memory.
  ~Impl() {
    Unhook();
    if (!rank.layout.alone && getpid() == process) {
      rank.shards.Synchronize(rank.side->get()).IgnoreError();
    }
  }

  uint64_t Bytes(ShardedBuffer buffer) const {
    switch (buffer) {
      case ShardedBuffer::kState:
        return state.state_bytes();
      case ShardedBuffer::kMasks:
        return state.mask_bytes();
      case ShardedBuffer::kWeights:
        return rank.layout.weights_bytes;
      case ShardedBuffer::kExchange:
        return rank.layout.exchange_bytes;
    }
    return 0;
  }

  absl::StatusOr<char*> Zeros(ShardedBuffer buffer, Stream stream) {
    const uint64_t bytes = Bytes(buffer);
    if (bytes == 0) return nullptr;
    void* memory = nullptr;
    if (rank.options.allocate) {
      ASSIGN_OR_RETURN(memory, rank.options.allocate(buffer, bytes));
      if (memory == nullptr || reinterpret_cast<uintptr_t>(memory) % 64 != 0) {
        return absl::InvalidArgumentError(
            "allocate must return memory that is aligned to 64 bytes");
      }
    } else {
      ASSIGN_OR_RETURN(Scratch scratch, rank.backend->Allocate(bytes));
      memory = owned.emplace_back(std::move(scratch)).get();
    }
    RETURN_IF_ERROR(rank.backend->Zero(memory, bytes, stream));
    return static_cast<char*>(memory);
  }

  absl::Status PlaceParameters(Stream stream) {
    Transfers moves;
    for (const zero::ParameterLayout& of : rank.layout.parameters) {
      Place& place = rank.places.emplace_back(Place{
          .weight = of.parameter.weight, .has_master = of.master.has_value()});
      if (of.fragments.empty()) continue;
      place.last_bucket = of.fragments.back().bucket;
      const uint64_t at = of.fragments.front().in_bucket;
      const Bucket& first = rank.layout.buckets[of.fragments.front().bucket];
      if (rank.options.contiguous_gradients) {
        place.gradient = Element(rank.exchange + first.gradients_offset,
                                 first.types.gradient, at);
      }
      if (rank.options.contiguous_parameters) {
        const DType dtype = of.parameter.dtype;
        place.weight = Element(rank.weights + first.weights_offset, dtype, at);
        moves.push_back(Copy(place.weight, dtype, of.parameter.weight, dtype,
                             of.parameter.size));
      }
    }
    return rank.Run(moves, stream);
  }

  absl::Status Start(Stream stream) {
    if (rank.options.durable) {
      RETURN_IF_ERROR(zero::CheckDurable(rank));
      state.Bind(rank.options.durable->parameters());
    } else {
      ASSIGN_OR_RETURN(char* moments, Zeros(ShardedBuffer::kState, stream));
      ASSIGN_OR_RETURN(char* masks, Zeros(ShardedBuffer::kMasks, stream));
      state.Bind(moments, masks);
    }
    ASSIGN_OR_RETURN(rank.weights, Zeros(ShardedBuffer::kWeights, stream));
    ASSIGN_OR_RETURN(rank.exchange, Zeros(ShardedBuffer::kExchange, stream));
    rank.options.allocate = nullptr;
    ASSIGN_OR_RETURN(found_inf, rank.backend->Allocate(sizeof(float)));
    RETURN_IF_ERROR(PlaceParameters(stream));
    if (rank.options.durable) return JoinRun(stream);
    RETURN_IF_ERROR(state.StartMasters(stream));
    return PlanUpdate(stream);
  }

  absl::Status JoinRun(Stream stream) {
    adam = std::exchange(rank.options.durable, std::nullopt);
    run = &adam->impl();
    run->before_commit = [this](Stream on) { return AwaitWeights(on); };
    run->after_commit = [this](Stream on) { return AfterCommit(on); };
    // A kill may have cut the last gather short.
    return run->begun ? Gather(/*overlap=*/false, stream)
                      : state.StartMasters(stream);
  }

  void Unhook() {
    if (run != nullptr) run->before_commit = run->after_commit = nullptr;
    run = nullptr;
    staged_step = staged_masks = staged_clear = false;
  }

  absl::Status AfterCommit(Stream stream) {
    const bool stepped = std::exchange(staged_step, false);
    const bool pruned = std::exchange(staged_masks, false);
    if (std::exchange(staged_clear, false)) {
      RETURN_IF_ERROR(gradients.Clear(stream));
    }
    if (run->begun && !stepped && !pruned) return absl::OkStatus();
    return Gather(stepped && rank.options.overlap_parameter_sync, stream);
  }

  absl::Status AwaitWeights(Stream stream) const {
    return rank.gathering ? rank.side->Join(stream) : absl::OkStatus();
  }

  absl::Status RequireCommitted() const {
    if (!staged_step) return absl::OkStatus();
    return absl::FailedPreconditionError(
        "a step is staged and needs the reduced gradients; commit the run "
        "before the next backward");
  }

  absl::Status PlanUpdate(Stream stream) {
    std::vector<Parameter> entries;
    for (const Fragment& fragment : state.fragments()) {
      entries.push_back(state.Entry(entries.size()));
      Parameter& entry = entries.back();
      entry.gradient_dtype =
          zero::ReducedType(rank.layout, rank.options, fragment);
      entry.masked = adam && adam->parameters()[entries.size() - 1].masked;
    }
    ASSIGN_OR_RETURN(
        adam, FusedOptimizer::Create(rank.shards.device(), Rule::kAdam, entries,
                                     stream));
    return absl::OkStatus();
  }

  absl::Status CheckIndex(uint64_t parameter) const {
    if (parameter < rank.places.size()) return absl::OkStatus();
    return absl::InvalidArgumentError(
        absl::StrCat("there is no parameter ", parameter,
                     "; the optimizer has ", rank.places.size()));
  }

  absl::Status Check(std::span<const LocalGradient> given) const {
    RETURN_IF_ERROR(RequireCommitted());
    for (const auto& [parameter, data] : given) {
      RETURN_IF_ERROR(CheckIndex(parameter));
      if (data == nullptr &&
          rank.layout.parameters[parameter].parameter.size > 0) {
        return absl::InvalidArgumentError(absl::StrCat(
            "the gradient of parameter ", parameter, " is null; leave it out"));
      }
    }
    return absl::OkStatus();
  }

  absl::Status RequireContiguousGradients() const {
    if (rank.options.contiguous_gradients) return absl::OkStatus();
    return absl::FailedPreconditionError(
        "there is no gradient buffer; ask for contiguous gradients");
  }

  // `input`, for this rank's fragments of the parameters that `only` names.
  StepInput ForShard(StepInput input, std::span<const uint8_t> only) {
    reduced.clear();
    for (const Fragment& fragment : state.fragments()) {
      const bool counts = only.empty() || only[fragment.parameter] != 0;
      reduced.push_back(counts ? gradients.Reduced(fragment) : nullptr);
    }
    input.gradients = reduced;
    input.mesh = {mesh.data(), rank.shards.size() > 1 ? 1U : 0U};
    if (rank.options.average_gradients && !rank.layout.reduces_to_mean) {
      const auto& replicas = rank.options.replicas;
      input.gradient_factor /=
          rank.shards.size() * (replicas.has_value() ? replicas->size() : 1);
    }
    return input;
  }

  absl::Status GatherBucket(const Bucket& bucket, Stream stream) {
    const DType wire = bucket.types.parameter;
    const bool staged = !rank.options.contiguous_parameters;
    char* whole = staged ? rank.Slot(0) : rank.weights + bucket.weights_offset;
    Transfers outgoing;
    Transfers incoming;
    for (const Fragment& fragment : bucket.fragments) {
      if (!staged) break;
      void* sent = Element(whole, wire, fragment.in_bucket);
      void* weight = rank.Weight(fragment);
      const DType dtype = bucket.types.weight;
      if (rank.Holds(fragment)) {
        outgoing.push_back(Copy(sent, wire, weight, dtype, fragment.size));
      }
      // The holder must end with the same rounded weights as the others.
      if (!rank.Holds(fragment) || wire != dtype) {
        incoming.push_back(Copy(weight, dtype, sent, wire, fragment.size));
      }
    }
    RETURN_IF_ERROR(rank.Run(outgoing, stream));
    RETURN_IF_ERROR(rank.shards.AllGather(
        Element(whole, wire, bucket.shard_size * rank.shards.rank()), whole,
        bucket.shard_size, wire, stream));
    // An aborted gather leaves another bucket's weights in the staging buffer.
    kernels::Gate gate = nullptr;
    if (run != nullptr && run->gate_after_collective) {
      ASSIGN_OR_RETURN(gate, run->gate_after_collective(stream));
    }
    return Pack(rank.shards.device(), incoming, stream, gate);
  }

  // In the order of forward, the reverse of the gradients'.
  absl::Status Gather(bool overlap, Stream stream) {
    if (rank.shards.size() == 1) return absl::OkStatus();
    Stream on = overlap ? rank.side->get() : stream;
    if (overlap) RETURN_IF_ERROR(rank.side->Follow(stream));
    rank.gathering = overlap;
    for (size_t i = rank.layout.buckets.size(); i-- > 0;) {
      RETURN_IF_ERROR(GatherBucket(rank.layout.buckets[i], on));
      if (overlap) RETURN_IF_ERROR(rank.side->Mark(i));
    }
    return absl::OkStatus();
  }

  zero::Rank rank;
  zero::GradientExchange gradients;
  zero::ShardState state;
  std::vector<Scratch> owned;
  Scratch found_inf;
  std::optional<FusedOptimizer> adam;
  FusedOptimizer::Impl* run = nullptr;  // Adam's, if it is a run's.
  // What the run's next commit is to be followed by.
  bool staged_step = false;
  bool staged_masks = false;
  bool staged_clear = false;
  std::vector<const void*> reduced;
  std::array<Communicator*, 1> mesh = {&rank.shards};
  pid_t process = getpid();
};

absl::StatusOr<DistributedFusedAdam> DistributedFusedAdam::Create(
    Communicator shards, std::span<const ShardedParameter> parameters,
    ShardingOptions options, Stream stream) {
  const Device device = shards.device();
  if (options.replicas.has_value() && options.replicas->size() == 1) {
    options.replicas.reset();
  }
  // First, so that no rank fails alone while the others wait for it.
  const std::string description = Signature(parameters, options);
  RETURN_IF_ERROR(Agree(shards, description));
  if (options.replicas.has_value()) {
    ASSIGN_OR_RETURN(options.replicas, options.replicas->On(device));
    RETURN_IF_ERROR(Agree(
        *options.replicas,
        absl::StrCat(shards.rank(), "/", shards.size(), " ", description)));
  }
  ASSIGN_OR_RETURN(zero::Layout layout,
                   zero::PlanLayout(parameters, options, shards.size()));
  zero::Rank rank = {std::move(shards), std::move(options), std::move(layout)};
  ASSIGN_OR_RETURN(rank.backend, Backend::Create(device));
  ASSIGN_OR_RETURN(rank.side, SideStream::Create(device));
  auto impl = std::make_unique<Impl>(std::move(rank));
  RETURN_IF_ERROR(impl->Start(stream));
  return DistributedFusedAdam(std::move(impl));
}

DistributedFusedAdam::DistributedFusedAdam(std::unique_ptr<Impl> impl)
    : impl_(std::move(impl)) {}
DistributedFusedAdam::DistributedFusedAdam(DistributedFusedAdam&&) noexcept =
    default;
DistributedFusedAdam& DistributedFusedAdam::operator=(
    DistributedFusedAdam&&) noexcept = default;
DistributedFusedAdam::~DistributedFusedAdam() = default;

std::span<const DistributedFusedAdam::Place> DistributedFusedAdam::places()
    const {
  return impl_->rank.places;
}

uint64_t DistributedFusedAdam::bytes(ShardedBuffer buffer) const {
  return impl_->Bytes(buffer);
}

absl::Status DistributedFusedAdam::AddGradients(
    std::span<const LocalGradient> gradients, Stream stream) {
  RETURN_IF_ERROR(impl_->Check(gradients));
  return impl_->gradients.Add(gradients, stream);
}

uint32_t DistributedFusedAdam::reduced_buckets() const {
  return impl_->gradients.reduced_buckets();
}

absl::Status DistributedFusedAdam::FinishGradients(Stream stream) {
  RETURN_IF_ERROR(impl_->RequireCommitted());
  return impl_->gradients.Finish(stream);
}

absl::Status DistributedFusedAdam::ZeroGradients(Stream stream) {
  impl_->staged_clear = impl_->staged_step;
  return impl_->staged_clear ? absl::OkStatus()
                             : impl_->gradients.Clear(stream);
}

absl::Status DistributedFusedAdam::AccumulateGradients(
    std::span<const LocalGradient> gradients, Stream stream) {
  RETURN_IF_ERROR(impl_->RequireContiguousGradients());
  RETURN_IF_ERROR(impl_->Check(gradients));
  return impl_->gradients.Accumulate(gradients, stream);
}

absl::Status DistributedFusedAdam::ShareGradient(size_t parameter) {
  RETURN_IF_ERROR(impl_->RequireContiguousGradients());
  RETURN_IF_ERROR(impl_->CheckIndex(parameter));
  impl_->gradients.Share(parameter);
  return absl::OkStatus();
}

absl::Status DistributedFusedAdam::SquaredNorm(const StepInput& input,
                                               std::span<const uint8_t> only,
                                               double* result, Stream stream) {
  if (!only.empty() && only.size() != places().size()) {
    return absl::InvalidArgumentError(
        "give `only` a byte for each parameter, or none");
  }
  RETURN_IF_ERROR(FinishGradients(stream));
  return impl_->adam->SquaredNorm(impl_->ForShard(input, only), result, stream);
}

absl::Status DistributedFusedAdam::Step(const StepInput& input, Stream stream) {
  Impl& self = *impl_;
  RETURN_IF_ERROR(WaitForParameters(stream));
  RETURN_IF_ERROR(FinishGradients(stream));
  ASSIGN_OR_RETURN(const auto given, self.gradients.Given(stream));
  StepInput shard = self.ForShard(input, given);
  if (input.found_inf != nullptr && !self.rank.layout.alone) {
    shard.found_inf = reinterpret_cast<float*>(self.found_inf.get());
    RETURN_IF_ERROR(self.rank.MaxOverRanks(
        input.found_inf, self.found_inf.get(), 1, DType::kFloat32, stream));
  }
  RETURN_IF_ERROR(self.adam->Step(shard, stream));
  self.gradients.UseUp();
  self.staged_step = self.run != nullptr;
  if (self.staged_step) return absl::OkStatus();
  return self.Gather(self.rank.options.overlap_parameter_sync, stream);
}

absl::Status DistributedFusedAdam::WaitForParameter(size_t parameter,
                                                    Stream stream) {
  RETURN_IF_ERROR(impl_->CheckIndex(parameter));
  const auto& fragments = impl_->rank.layout.parameters[parameter].fragments;
  if (!impl_->rank.gathering || fragments.empty()) return absl::OkStatus();
  return impl_->rank.side->Await(fragments.front().bucket, stream);
}

absl::Status DistributedFusedAdam::WaitForParameters(Stream stream) {
  return impl_->AwaitWeights(stream);
}

absl::Status DistributedFusedAdam::SetMasks(std::span<const Mask> masks,
                                            Stream stream) {
  for (const Mask& mask : masks) {
    RETURN_IF_ERROR(impl_->CheckIndex(mask.parameter));
  }
  RETURN_IF_ERROR(WaitForParameters(stream));
  const zero::ShardState& state = impl_->state;
  FusedOptimizer::Impl* run = impl_->run;
  const bool starting = run != nullptr && !run->begun;
  for (const auto& [parameter, bits] : masks) {
    for (size_t i = state.FirstOf(parameter); i < state.FirstOf(parameter + 1);
         ++i) {
      const uint8_t* own =
          bits != nullptr ? bits + state.fragments()[i].start / 8 : nullptr;
      RETURN_IF_ERROR(starting ? run->plan.SetMask(i, own, stream)
                               : impl_->adam->SetMask(i, own, stream));
    }
  }
  impl_->staged_masks = run != nullptr;
  if (run != nullptr) return absl::OkStatus();
  return impl_->Gather(/*overlap=*/false, stream);
}

absl::Status DistributedFusedAdam::FollowWeights(size_t parameter,
                                                 Stream stream) {
  RETURN_IF_ERROR(WaitForParameter(parameter, stream));
  return impl_->state.FollowWeights(parameter, stream);
}

absl::Status DistributedFusedAdam::ReadState(size_t parameter,
                                             UnshardedState& state,
                                             Stream stream) {
  RETURN_IF_ERROR(WaitForParameter(parameter, stream));
  return impl_->state.Read(parameter, state, stream);
}

absl::Status DistributedFusedAdam::WriteState(size_t parameter,
                                              const UnshardedState& state,
                                              Stream stream) {
  if (state.step_count < 0) {
    return absl::InvalidArgumentError("a step count must be 0 or more");
  }
  if (impl_->run != nullptr && impl_->run->begun) {
    return absl::FailedPreconditionError(
        "no commit would cover this write; make it before the run begins");
  }
  RETURN_IF_ERROR(WaitForParameter(parameter, stream));
  return impl_->state.Write(parameter, state, stream);
}

absl::Status DistributedFusedAdam::LeaveRun(std::span<void* const> weights,
                                            Stream stream) {
  Impl& self = *impl_;
  if (self.run == nullptr || weights.size() != self.rank.places.size()) {
    return absl::InvalidArgumentError(
        "only a run's optimizer can leave it, with one weight for each "
        "parameter");
  }
  RETURN_IF_ERROR(WaitForParameters(stream));
  ASSIGN_OR_RETURN(char* moments, self.Zeros(ShardedBuffer::kState, stream));
  ASSIGN_OR_RETURN(char* masks, self.Zeros(ShardedBuffer::kMasks, stream));
  RETURN_IF_ERROR(self.state.MoveTo(moments, masks, stream));
  RETURN_IF_ERROR(self.rank.backend->Synchronize(stream));
  self.run->staged = {};
  self.Unhook();
  for (size_t i = 0; i < weights.size(); ++i) {
    self.rank.places[i].weight = weights[i];
  }
  RETURN_IF_ERROR(self.gradients.Clear(stream));
  return self.PlanUpdate(stream);
}

}  // namespace gpumemd
