#include "client/worker/zero/durable.h"

#include <algorithm>

#include "client/worker/optimizer/fused_optimizer_impl.h"
#include "platform/status_macros.h"

namespace gpumemd {
namespace {

RunSpec::Optimizer DescribeShard(const zero::Layout& layout,
                                 const ShardingOptions& options, int rank) {
  RunSpec::Optimizer optimizer;
  for (const zero::ParameterLayout& of : layout.parameters) {
    optimizer.gathered.push_back(optimizer.gathered.size());
    const DType state = of.parameter.state_dtype;
    for (const zero::Fragment& fragment : of.fragments) {
      if (fragment.rank != rank) continue;
      optimizer.parameters.push_back({
          .weight = fragment.parameter,
          .group = of.parameter.group,
          .master = of.master,
          .gradient_dtype = zero::ReducedType(layout, options, fragment),
          .state_dtype = state,
          .scaled_state = options.scaled_states && state != DType::kFloat32,
          .fragment = RunSpec::Range{fragment.start, fragment.size},
      });
    }
  }
  return optimizer;
}

}  // namespace

absl::StatusOr<RunSpec::Optimizer> DistributedFusedAdam::Describe(
    const Communicator& shards, std::span<const ShardedParameter> parameters,
    const ShardingOptions& options) {
  ShardingOptions planned = options;
  if (planned.replicas && planned.replicas->size() == 1)
    planned.replicas.reset();
  ASSIGN_OR_RETURN(const zero::Layout layout,
                   zero::PlanLayout(parameters, planned, shards.size()));
  return DescribeShard(layout, planned, shards.rank());
}

absl::Status zero::CheckDurable(const Rank& rank) {
  if (rank.options.contiguous_parameters) {
    return absl::InvalidArgumentError(
        "a run's weights stay in its pool; leave out contiguous_parameters");
  }
  const auto fits = [&rank](const RunSpec::Trained& wanted,
                            const Parameter& got) {
    const ShardedParameter& of =
        rank.layout.parameters[wanted.weight].parameter;
    const auto [start, size] = wanted.fragment.value_or(RunSpec::Range{});
    const bool has_master = got.master.data != nullptr;
    return got.weight == Element(of.weight, of.dtype, start) &&
           got.size == size && got.dtype == of.dtype &&
           got.gradient_dtype.value_or(got.dtype) == wanted.gradient_dtype &&
           got.first_moment.data != nullptr &&
           got.second_moment.data != nullptr &&
           got.first_moment.dtype == wanted.state_dtype &&
           (got.first_moment.scales != nullptr) == wanted.scaled_state &&
           (has_master ? got.master_kind == wanted.master : !wanted.master);
  };
  const FusedOptimizer& durable = *rank.options.durable;
  const RunSpec::Optimizer wanted =
      DescribeShard(rank.layout, rank.options, rank.shards.rank());
  if (durable.impl().mode == FusedOptimizer::Impl::Mode::kStaged &&
      !durable.impl().after_commit &&
      std::ranges::equal(wanted.parameters, durable.parameters(), fits)) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      "`durable` is not this shard; give the unused optimizer of an open run "
      "whose spec has what Describe returned, and that run's weights");
}

}  // namespace gpumemd
