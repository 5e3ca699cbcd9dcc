#ifndef GPUMEMD_CLIENT_WORKER_OPTIMIZER_MUON_MUON_PLAN_H_
#define GPUMEMD_CLIENT_WORKER_OPTIMIZER_MUON_MUON_PLAN_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/worker/backend/backend.h"
#include "client/worker/optimizer/muon/matrix_math.h"
#include "client/worker/optimizer/muon/schedule.h"
#include "gpumemd/communicator.h"
#include "gpumemd/fused_optimizer.h"
#include "kernels/step.h"

namespace gpumemd::muon {

// The part of a step that moves Muon's matrices.
class MuonPlan {
 public:
  // What the matrices' part needs of one step. The tables are in the
  // schedule's order.
  struct Work {
    Backend& backend;
    const kernels::Step& step;  // With its decisions made.
    std::span<const kernels::TensorEntry> entries;
    std::span<const kernels::TensorInput> inputs;
    std::span<const GroupOptions> groups;
    char* scratch;
    Stream stream;
  };

  // Collective, if `options` has ranks. It lays `entries`, which describe
  // `parameters`, out in the workspace.
  static absl::StatusOr<MuonPlan> Create(
      Device device, std::span<const Parameter> parameters,
      const MuonOptions& options, std::span<kernels::TensorEntry> entries);

  // The order that the tables must have. The matrices come last.
  std::span<const uint32_t> order() const { return schedule_.order; }
  uint32_t matrix_count() const;
  uint64_t scratch_bytes() const;
  // Empty if there is no matrix.
  std::string library() const { return math_ ? math_->name() : ""; }

  absl::Status Run(const Work& work);

 private:
  // Two batches, the first of which has the data.
  struct Buffers {
    char* full;
    char* spare;
  };

  MuonPlan() = default;

  uint64_t Bytes(uint64_t elements) const;
  Buffers BuffersOf(const Chunk& chunk, const Work& work) const;
  absl::Status RunPass(const kernels::AnyPass& pass, const Chunk& chunk,
                       kernels::Column workspace, const Work& work) const;
  // Turns the shards of many matrices into some whole ones, or back.
  absl::Status Exchange(const Chunk& chunk, Buffers& buffers, Stream stream);
  // From this rank's shards of the directions to those of the results.
  absl::StatusOr<Buffers> OrthogonalizeChunk(const Chunk& chunk,
                                             const Work& work);
  // One chunk for each replica, or fewer.
  absl::Status RunRound(std::span<const Chunk> chunks, const Work& work);

  Schedule schedule_;
  std::unique_ptr<MatrixMath> math_;
  std::optional<Communicator> shards_;
  std::optional<Communicator> replicas_;
};

}  // namespace gpumemd::muon

#endif  // GPUMEMD_CLIENT_WORKER_OPTIMIZER_MUON_MUON_PLAN_H_
