#ifndef GPUMEMD_CLIENT_WORKER_OPTIMIZER_MUON_SCHEDULE_H_
#define GPUMEMD_CLIENT_WORKER_OPTIMIZER_MUON_SCHEDULE_H_

#include <cstdint>
#include <span>
#include <vector>

#include "gpumemd/fused_optimizer.h"

namespace gpumemd::muon {

// Matrices of one shape that go through the workspace together. One replica
// orthogonalises them, and its shards take turns: matrix i is made whole on
// shard i % shards, in slot i / shards of that rank's batch.
struct Chunk {
  uint32_t first;  // In Schedule::order.
  uint32_t count;
  uint32_t rows;  // As they lie in memory.
  uint32_t columns;
  uint32_t shards;
  uint64_t shard_size;  // The elements of the largest shard.
  uint64_t stride;      // The elements of a slot.

  uint32_t slots() const { return (count + shards - 1) / shards; }
  // Where this rank's shard of matrix `i` lies, among those that it exchanges.
  uint64_t StartOf(uint32_t i) const {
    return i / shards * stride + i % shards * shard_size;
  }
};

// Which matrices go together, and when. It is the same on all ranks, and does
// no I/O.
struct Schedule {
  // The parameters that are no matrices, and then those of each chunk.
  std::vector<uint32_t> order;
  // The costliest first, so that the replicas that work at the same time have
  // about as much to do. Chunk i is the work of replica i % replicas.
  std::vector<Chunk> chunks;
  // The most that any chunk needs: twice a batch, and then its squares or a
  // batch from another replica.
  uint64_t workspace_elements = 0;
};

// The workspace has `limit` elements at most, unless one matrix needs more.
Schedule PlanSchedule(std::span<const Parameter> parameters, uint32_t shards,
                      uint32_t replicas, uint64_t limit);

}  // namespace gpumemd::muon

#endif  // GPUMEMD_CLIENT_WORKER_OPTIMIZER_MUON_SCHEDULE_H_
