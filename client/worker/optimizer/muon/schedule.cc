#include "client/worker/optimizer/muon/schedule.h"

#include <algorithm>
#include <functional>
#include <map>
#include <tuple>
#include <utility>

#include "client/worker/optimizer/muon/newton_schulz.h"

namespace gpumemd::muon {
namespace {

uint64_t CountOf(uint64_t items, uint64_t each) {
  return (items + each - 1) / each;
}

uint64_t ElementsOfSlot(const Chunk& chunk) {
  return 2 * chunk.stride + SquareElements(chunk.rows, chunk.columns);
}

double Cost(const Chunk& chunk) {
  return 1.0 * chunk.slots() * chunk.rows * chunk.columns *
         std::min(chunk.rows, chunk.columns);
}

}  // namespace

Schedule PlanSchedule(std::span<const Parameter> parameters, uint32_t shards,
                      uint32_t replicas, uint64_t limit) {
  Schedule schedule;
  std::map<std::tuple<uint32_t, uint32_t, uint32_t>, std::vector<uint32_t>>
      alike;
  for (uint32_t i = 0; i < parameters.size(); ++i) {
    const auto& [rows, columns, column_major, sharded] = parameters[i].matrix;
    if (rows == 0) {
      schedule.order.push_back(i);
      continue;
    }
    alike[{column_major ? columns : rows, column_major ? rows : columns,
           sharded ? shards : 1}]
        .push_back(i);
  }
  for (const auto& [shape, members] : alike) {
    Chunk chunk = {};
    std::tie(chunk.rows, chunk.columns, chunk.shards) = shape;
    chunk.shard_size = CountOf(chunk.rows, chunk.shards) * chunk.columns;
    chunk.stride = StrideOf(chunk.shard_size * chunk.shards);
    const uint64_t room = std::clamp<uint64_t>(
        limit / std::max(ElementsOfSlot(chunk),
                         replicas > 1 ? 3 * chunk.stride : 0),
        1, MatrixMath::kMaxBatch);
    // As few chunks for each replica as will do, all of about the same size.
    const uint64_t slots = CountOf(members.size(), chunk.shards);
    const uint64_t chunks = CountOf(slots, room * replicas) * replicas;
    const uint64_t each = CountOf(slots, chunks) * chunk.shards;
    for (uint64_t at = 0; at < members.size(); at += each) {
      chunk.first = static_cast<uint32_t>(schedule.order.size() + at);
      chunk.count = static_cast<uint32_t>(std::min(each, members.size() - at));
      schedule.chunks.push_back(chunk);
      schedule.workspace_elements = std::max(
          schedule.workspace_elements, chunk.slots() * ElementsOfSlot(chunk));
    }
    schedule.order.insert(schedule.order.end(), members.begin(), members.end());
  }
  uint64_t largest_batch = 0;
  for (const Chunk& chunk : schedule.chunks) {
    largest_batch = std::max(largest_batch, chunk.slots() * chunk.stride);
  }
  if (replicas > 1) {
    schedule.workspace_elements =
        std::max(schedule.workspace_elements, 3 * largest_batch);
  }
  std::ranges::stable_sort(schedule.chunks, std::greater(), Cost);
  return schedule;
}

}  // namespace gpumemd::muon
