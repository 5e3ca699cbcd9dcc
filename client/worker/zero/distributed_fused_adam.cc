#include "gpumemd/distributed_fused_adam.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "client/worker/collectives/same_on_all.h"
#include "client/worker/zero/gradient_exchange.h"
#include "client/worker/zero/rank.h"
#include "client/worker/zero/shard_state.h"
#include "client/worker/zero/slices.h"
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
  return RequireSameOnAll(ranks, description,
                          "their parameters or sharding options; give every "
                          "rank the same ones, in the same order");
}

}  // namespace

struct DistributedFusedAdam::Impl {
  explicit Impl(zero::Rank given)
      : rank(std::move(given)), gradients(rank), state(rank) {}
  // The side stream may still be writing to the caller's memory.
  ~Impl() {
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
      ASSIGN_OR_RETURN(owned[buffer], rank.backend->Allocate(bytes));
      memory = owned[buffer].get();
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
    char* moments = nullptr;
    if (!rank.options.slices.has_value()) {
      ASSIGN_OR_RETURN(moments, Zeros(ShardedBuffer::kState, stream));
    }
    ASSIGN_OR_RETURN(char* masks, Zeros(ShardedBuffer::kMasks, stream));
    ASSIGN_OR_RETURN(rank.weights, Zeros(ShardedBuffer::kWeights, stream));
    ASSIGN_OR_RETURN(rank.exchange, Zeros(ShardedBuffer::kExchange, stream));
    rank.options.allocate = nullptr;
    ASSIGN_OR_RETURN(found_inf, rank.backend->Allocate(sizeof(float)));
    RETURN_IF_ERROR(PlaceParameters(stream));
    return state.Start(moments, masks, stream);
  }

  // The bytes of the largest bucket of weights, as they are sent.
  uint64_t LargestGather() const {
    uint64_t largest = 0;
    for (const Bucket& bucket : rank.layout.buckets) {
      largest = std::max(largest, bucket.shard_size * rank.shards.size() *
                                      DTypeSize(bucket.types.parameter));
    }
    return largest;
  }

  // Frees one of this object's own buffers, unless one of `users` lies in it.
  void FreeIfUnused(ShardedBuffer buffer, std::span<const void* const> users) {
    const auto found = owned.find(buffer);
    if (found == owned.end()) return;
    const char* start = found->second.get();
    const char* end = start + Bytes(buffer);
    const auto inside = [&](const void* at) {
      const std::less<const void*> before;
      return !before(at, start) && before(at, end);
    };
    if (std::ranges::none_of(users, inside)) owned.erase(found);
  }

  absl::Status Move(std::span<const ShardedSlice> slices,
                    std::span<void* const> weights, Stream stream) {
    std::vector<Place> places = rank.places;
    bool weights_moved = false;
    for (size_t i = 0; i < weights.size(); ++i) {
      if (rank.layout.parameters[i].parameter.size == 0) continue;
      if (weights[i] == nullptr) {
        return absl::InvalidArgumentError(
            absl::StrCat("parameter ", i, " has a null weight"));
      }
      weights_moved |= places[i].weight != weights[i];
      places[i].weight = weights[i];
    }
    const bool leaves_buffer =
        weights_moved && rank.options.contiguous_parameters;
    if (leaves_buffer && rank.shards.size() > 1 &&
        rank.layout.slot_bytes < LargestGather()) {
      ASSIGN_OR_RETURN(gather_buffer, rank.backend->Allocate(LargestGather()));
      RETURN_IF_ERROR(
          rank.backend->Zero(gather_buffer.get(), LargestGather(), stream));
    }
    // Queued work may still use the memory that is about to be freed.
    RETURN_IF_ERROR(rank.backend->Synchronize(stream));
    RETURN_IF_ERROR(state.Move(slices, places, stream));
    std::ranges::copy(places, rank.places.begin());
    if (leaves_buffer) rank.options.contiguous_parameters = false;

    std::vector<const void*> in_use;
    for (const ShardedSlice& slice : slices) {
      in_use.insert(in_use.end(), {slice.data, slice.scales});
    }
    for (const Place& place : places) in_use.push_back(place.weight);
    FreeIfUnused(ShardedBuffer::kState, in_use);
    FreeIfUnused(ShardedBuffer::kWeights, in_use);
    return absl::OkStatus();
  }

  absl::Status CheckIndex(uint64_t parameter) const {
    if (parameter < rank.places.size()) return absl::OkStatus();
    return absl::InvalidArgumentError(
        absl::StrCat("there is no parameter ", parameter,
                     "; the optimizer has ", rank.places.size()));
  }

  absl::Status Check(std::span<const LocalGradient> given) const {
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
    const bool in_place = rank.options.contiguous_parameters;
    char* whole = gather_buffer.get();
    if (in_place) {
      whole = rank.weights + bucket.weights_offset;
    } else if (whole == nullptr) {
      whole = rank.Slot(0);
    }
    Transfers outgoing;
    Transfers incoming;
    for (const Fragment& fragment : bucket.fragments) {
      if (in_place) break;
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
    return rank.Run(incoming, stream);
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
  std::map<ShardedBuffer, Scratch> owned;
  // For weights that have left kWeights, where no staging buffer holds a
  // bucket.
  Scratch gather_buffer;
  Scratch found_inf;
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

absl::StatusOr<std::vector<ShardedSlice>> DistributedFusedAdam::PlanSlices(
    const Communicator& shards, std::span<const ShardedParameter> parameters,
    const ShardingOptions& options) {
  ASSIGN_OR_RETURN(const zero::Layout layout,
                   zero::PlanLayout(parameters, options, shards.size()));
  return zero::PlanSlices(layout, options, shards.rank());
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
  return impl_->gradients.Finish(stream);
}

absl::Status DistributedFusedAdam::ZeroGradients(Stream stream) {
  return impl_->gradients.Clear(stream);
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
  return impl_->state.adam().SquaredNorm(impl_->ForShard(input, only), result,
                                         stream);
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
  RETURN_IF_ERROR(self.state.adam().Step(shard, stream));
  self.gradients.UseUp();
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
  const zero::Rank& rank = impl_->rank;
  return rank.gathering ? rank.side->Join(stream) : absl::OkStatus();
}

absl::Status DistributedFusedAdam::SetMasks(std::span<const Mask> masks,
                                            Stream stream) {
  for (const Mask& mask : masks) {
    RETURN_IF_ERROR(impl_->CheckIndex(mask.parameter));
  }
  RETURN_IF_ERROR(WaitForParameters(stream));
  RETURN_IF_ERROR(impl_->state.SetMasks(masks, stream));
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
  RETURN_IF_ERROR(WaitForParameter(parameter, stream));
  return impl_->state.Write(parameter, state, stream);
}

std::vector<ShardedSlice> DistributedFusedAdam::slices() const {
  return impl_->state.Slices();
}

absl::Status DistributedFusedAdam::MoveSlices(
    std::span<const ShardedSlice> slices, std::span<void* const> weights,
    Stream stream) {
  if (!weights.empty() && weights.size() != places().size()) {
    return absl::InvalidArgumentError(absl::StrCat(
        "there are ", weights.size(), " weights for ", places().size(),
        " parameters; give one for each, or none"));
  }
  RETURN_IF_ERROR(WaitForParameters(stream));
  return impl_->Move(slices, weights, stream);
}

absl::Status DistributedFusedAdam::GatherWeights(Stream stream) {
  RETURN_IF_ERROR(WaitForParameters(stream));
  return impl_->Gather(/*overlap=*/false, stream);
}

}  // namespace gpumemd
