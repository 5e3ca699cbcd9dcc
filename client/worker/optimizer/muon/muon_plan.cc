#include "client/worker/optimizer/muon/muon_plan.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "absl/strings/str_format.h"
#include "client/worker/collectives/same_on_all.h"
#include "client/worker/optimizer/muon/newton_schulz.h"
#include "client/worker/optimizer/step_tables.h"
#include "platform/status_macros.h"

namespace gpumemd::muon {
namespace {

// A BLAS counts rows and columns in 32 bits.
constexpr uint32_t kMaxSide = 1 << 30;

uint32_t SizeOf(const std::optional<Communicator>& ranks) {
  return ranks.has_value() ? ranks->size() : 1;
}

uint32_t RankIn(const std::optional<Communicator>& ranks) {
  return ranks.has_value() ? ranks->rank() : 0;
}

absl::StatusOr<std::unique_ptr<MatrixMath>> MakeMatrixMath(Device device) {
  if (device.is_host()) return MakeHostMatrixMath();
#if GPUMEMD_HAS_CUDA
  return MakeCudaMatrixMath(device.ordinal());
#else
  return BuiltWithoutCuda(device);
#endif
}

absl::Status Check(const Parameter& parameter, size_t index,
                   const std::optional<Communicator>& shards) {
  const auto& [rows, columns, column_major, sharded] = parameter.matrix;
  if (rows == 0) return absl::OkStatus();
  if (columns == 0 || std::max(rows, columns) > kMaxSide ||
      (sharded && column_major)) {
    return absl::InvalidArgumentError(
        absl::StrFormat("parameter %d is a %d by %d matrix; give it 1 to 2^30 "
                        "rows and columns, "
                        "and make it row-major if it is sharded",
                        index, rows, columns));
  }
  const uint64_t ranks = sharded ? SizeOf(shards) : 1;
  const uint64_t most = (rows + ranks - 1) / ranks;
  const uint64_t before =
      std::min<uint64_t>(sharded ? RankIn(shards) * most : 0, rows);
  const uint64_t size = std::min(most, rows - before) * columns;
  if (parameter.size == size) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat(
      "parameter %d has %d elements, but this rank's part of a %d by %d matrix "
      "has %d; correct its shape, or its sharding",
      index, parameter.size, rows, columns, size));
}

}  // namespace

absl::StatusOr<MuonPlan> MuonPlan::Create(
    Device device, std::span<const Parameter> parameters,
    const MuonOptions& options, std::span<kernels::TensorEntry> entries) {
  MuonPlan plan;
  std::string shapes = absl::StrFormat("%d", options.scratch_limit);
  for (const Parameter& each : parameters) {
    const auto& [rows, columns, column_major, sharded] = each.matrix;
    if (rows == 0) continue;
    absl::StrAppendFormat(&shapes, " %d %d %d%d", rows, columns, column_major,
                          sharded);
  }
  // First, so that no rank fails alone while the others wait for it.
  for (const auto& [given, kept] : {std::pair(options.shards, &plan.shards_),
                                    {options.replicas, &plan.replicas_}}) {
    if (given == nullptr || given->size() == 1) continue;
    if (!options.ranks_agree) {
      RETURN_IF_ERROR(RequireSameOnAll(
          *given, shapes,
          "the matrices that Muon has gradients for; give every rank the same "
          "ones, in the same order"));
    }
    ASSIGN_OR_RETURN(*kept, given->On(device));
  }
  for (size_t i = 0; i < parameters.size(); ++i) {
    RETURN_IF_ERROR(Check(parameters[i], i, plan.shards_));
    if (parameters[i].matrix.rows == 0 || plan.math_ != nullptr) continue;
    ASSIGN_OR_RETURN(plan.math_, MakeMatrixMath(device));
  }
  plan.schedule_ = PlanSchedule(
      parameters, SizeOf(plan.shards_), SizeOf(plan.replicas_),
      plan.math_ != nullptr ? options.scratch_limit / plan.Bytes(1) : 0);
  for (const Chunk& chunk : plan.schedule_.chunks) {
    for (uint32_t i = 0; i < chunk.count; ++i) {
      kernels::TensorEntry& entry = entries[plan.order()[chunk.first + i]];
      entry.workspace_start = chunk.StartOf(i);
      entry.aligned &= entry.workspace_start % 4 == 0;
    }
  }
  return plan;
}

uint32_t MuonPlan::matrix_count() const {
  uint32_t count = 0;
  for (const Chunk& chunk : schedule_.chunks) count += chunk.count;
  return count;
}

uint64_t MuonPlan::Bytes(uint64_t elements) const {
  return elements * kernels::SizeOf(math_->type());
}

uint64_t MuonPlan::scratch_bytes() const {
  if (math_ == nullptr) return 0;
  return math_->scratch_bytes() + Bytes(schedule_.workspace_elements);
}

MuonPlan::Buffers MuonPlan::BuffersOf(const Chunk& chunk,
                                      const Work& work) const {
  char* first = work.scratch + math_->scratch_bytes();
  return {first, first + Bytes(chunk.slots() * chunk.stride)};
}

absl::Status MuonPlan::RunPass(const kernels::AnyPass& pass, const Chunk& chunk,
                               kernels::Column workspace,
                               const Work& work) const {
  kernels::Step step = work.step;
  step.range = RangeOf(work.entries, chunk.first, chunk.first + chunk.count);
  step.workspace = workspace;
  return work.backend.kernels().Update(pass, step, work.stream);
}

absl::Status MuonPlan::Exchange(const Chunk& chunk, Buffers& buffers,
                                Stream stream) {
  if (chunk.shards == 1 || !shards_.has_value()) return absl::OkStatus();
  for (uint32_t slot = 0; slot < chunk.slots(); ++slot) {
    const uint64_t at = Bytes(slot * chunk.stride);
    RETURN_IF_ERROR(shards_->AllToAll(buffers.full + at, buffers.spare + at,
                                      Bytes(chunk.shard_size), DType::kUInt8,
                                      stream));
  }
  std::swap(buffers.full, buffers.spare);
  return absl::OkStatus();
}

absl::StatusOr<MuonPlan::Buffers> MuonPlan::OrthogonalizeChunk(
    const Chunk& chunk, const Work& work) {
  Buffers buffers = BuffersOf(chunk, work);
  char* squares = buffers.spare + Bytes(chunk.slots() * chunk.stride);
  for (uint32_t i = 0; i < chunk.count; ++i) {
    // Another rank may have a gradient for it, and must not get stale data.
    if (work.inputs[chunk.first + i].gradient != nullptr) continue;
    RETURN_IF_ERROR(work.backend.Zero(buffers.full + Bytes(chunk.StartOf(i)),
                                      Bytes(chunk.shard_size), work.stream));
  }
  RETURN_IF_ERROR(Exchange(chunk, buffers, work.stream));

  const uint32_t own = chunk.shards == 1 ? 0 : RankIn(shards_);
  const uint32_t filled = (chunk.count + chunk.shards - 1 - own) / chunk.shards;
  const auto options = [&](uint32_t slot) {
    const GroupOptions& group =
        work.groups[work.entries[chunk.first + slot * chunk.shards + own]
                        .group];
    return std::pair(group.newton_schulz, static_cast<float>(group.epsilon));
  };
  // Groups may differ in their iteration, so each run of equal ones is a batch.
  // All must end in the buffer where the first does.
  std::optional<bool> in_spare;
  for (uint32_t slot = 0, end = 0; slot < filled; slot = end) {
    while (end < filled && options(end) == options(slot)) ++end;
    const uint64_t at = Bytes(slot * chunk.stride);
    const Batch batch = {buffers.full + at, end - slot,    chunk.rows,
                         chunk.columns,     chunk.columns, chunk.stride};
    ASSIGN_OR_RETURN(
        const bool moved,
        Orthogonalize(*math_, {batch, buffers.spare + at, squares,
                               options(slot).first, options(slot).second}));
    if (!in_spare.has_value()) in_spare = moved;
    if (moved == *in_spare) continue;
    RETURN_IF_ERROR(
        work.backend.Copy((moved ? buffers.full : buffers.spare) + at,
                          (moved ? buffers.spare : buffers.full) + at,
                          Bytes(batch.count * chunk.stride), work.stream));
  }
  if (in_spare.value_or(false)) std::swap(buffers.full, buffers.spare);
  RETURN_IF_ERROR(Exchange(chunk, buffers, work.stream));
  return buffers;
}

absl::Status MuonPlan::RunRound(std::span<const Chunk> chunks,
                                const Work& work) {
  const uint32_t own = RankIn(replicas_);
  for (uint32_t i = 0; i < chunks.size(); ++i) {
    char* directions = i == own ? BuffersOf(chunks[i], work).full : nullptr;
    RETURN_IF_ERROR(RunPass(kernels::MuonMomentum{}, chunks[i],
                            {directions, nullptr, math_->input_type()}, work));
  }
  // What other replicas send lies after both batches of this one's chunk.
  char* results = nullptr;
  char* received = BuffersOf(chunks[0], work).full;
  if (own < chunks.size()) {
    ASSIGN_OR_RETURN(const Buffers buffers,
                     OrthogonalizeChunk(chunks[own], work));
    results = buffers.full;
    received = std::max(buffers.full, buffers.spare) +
               Bytes(chunks[own].slots() * chunks[own].stride);
  }
  for (uint32_t i = 0; i < chunks.size(); ++i) {
    char* updates = i == own ? results : received;
    if (replicas_.has_value()) {
      RETURN_IF_ERROR(replicas_->Broadcast(
          updates, Bytes(chunks[i].slots() * chunks[i].stride), DType::kUInt8,
          static_cast<int>(i), work.stream));
    }
    RETURN_IF_ERROR(RunPass(kernels::MuonWeights{}, chunks[i],
                            {updates, nullptr, math_->type()}, work));
  }
  return absl::OkStatus();
}

absl::Status MuonPlan::Run(const Work& work) {
  if (math_ == nullptr) return absl::OkStatus();
  RETURN_IF_ERROR(math_->Use(work.scratch, work.stream));
  for (std::span<const Chunk> rest = schedule_.chunks; !rest.empty();) {
    const size_t count = std::min<size_t>(SizeOf(replicas_), rest.size());
    RETURN_IF_ERROR(RunRound(rest.first(count), work));
    rest = rest.subspan(count);
  }
  return absl::OkStatus();
}

}  // namespace gpumemd::muon
