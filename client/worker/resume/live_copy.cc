#include "client/worker/resume/live_copy.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <unordered_map>
#include <utility>

#include "platform/status_macros.h"
#include "platform/text.h"

namespace gpumemd::resume {
namespace {

using checkpoint::Chunk;
using checkpoint::Heap;

// A tensor that holds `home`.
Tensor ViewOf(const Chunk& home, TensorSpec spec, uint64_t offset,
              uint64_t bytes) {
  const auto view = std::make_shared<std::pair<Tensor::Mapped, Chunk>>(
      Tensor::Mapped{.spec = std::move(spec),
                     .device = home->device(),
                     .data = checkpoint::DataOf(home) + offset,
                     .bytes = bytes,
                     .read_only = home->read_only(),
                     .imported = home->imported()},
      home);
  return Tensor({view, &view->first});
}

// Whether the block is one tensor with no byte to spare.
bool IsCovered(const state::Table& table, const state::Block& block) {
  const TensorSpec& spec = table.tensors()[block.first_tensor].spec;
  const uint64_t bytes = std::reduce(spec.shape.begin(), spec.shape.end(),
                                     DTypeSize(spec.dtype), std::multiplies());
  return block.plain && bytes == block.bytes;
}

Heap::Request RequestFor(const state::Table& table, const state::Block& block,
                         bool resized) {
  TensorSpec like = {"", DType::kUInt8, {static_cast<int64_t>(block.bytes)}};
  if (block.plain) like = table.tensors()[block.first_tensor].spec;
  like.name = block.name;
  return {block.bytes, resized ? block.bytes * 3 / 2 : 0, std::move(like)};
}

}  // namespace

std::vector<std::string> Placement::HomeNames() const {
  std::vector<std::string> names;
  names.reserve(homes.size());
  for (size_t i = 0; i < homes.size(); ++i) {
    names.push_back(table->blocks()[i].shared ? checkpoint::kNoChunk
                                              : homes[i]->spec().name);
  }
  return names;
}

Tensor Placement::TensorAt(size_t index) const {
  const StateTensor& tensor = table->tensors()[index];
  return ViewOf(homes[table->block_of(index)], tensor.spec,
                tensor.storage_offset, table->bytes_of(index));
}

Tensor Placement::StorageAt(size_t index) const {
  const size_t at = table->block_of(index);
  const state::Block& block = table->blocks()[at];
  return ViewOf(
      homes[at],
      {block.name, DType::kUInt8, {static_cast<int64_t>(block.bytes)}, {1}}, 0,
      block.bytes);
}

absl::StatusOr<Heap*> LiveCopy::HeapFor(bool on_host) {
  const size_t which = on_host && !pools_.live().device().is_host() ? 1 : 0;
  if (heaps_[which] == nullptr) {
    ASSIGN_OR_RETURN(Pool pool, which == 1 ? pools_.cpu() : pools_.live());
    ASSIGN_OR_RETURN(std::vector<Tensor> tensors, pool.ListTensors());
    std::erase_if(tensors, [](const Tensor& tensor) {
      return tensor.spec().name.starts_with(kOwnFolder);
    });
    heaps_[which] = std::make_unique<Heap>(pool, "", tensors);
    observations_[which] = pool.Observe(
        {.before_unmap = [this](const SegmentView&) { before_unmap_(); }});
  }
  return heaps_[which].get();
}

absl::StatusOr<std::shared_ptr<const Placement>> LiveCopy::Find(
    const checkpoint::StoredTable& stored) {
  auto placement = std::make_shared<Placement>(Placement{stored.table});
  for (const state::Block& block : stored.table->blocks()) {
    Chunk home;
    if (!block.shared) {
      ASSIGN_OR_RETURN(Heap* const heap, HeapFor(block.on_host));
      home = heap->Find(stored.homes[placement->homes.size()]);
      if (home == nullptr || home->bytes() < block.bytes) return nullptr;
    }
    placement->data.push_back(checkpoint::DataOf(home));
    placement->homes.push_back(std::move(home));
  }
  return placement;
}

absl::StatusOr<std::shared_ptr<const Placement>> LiveCopy::Place(
    std::shared_ptr<const state::Table> table, const Placement* previous,
    const SharedHomes& shared, Backend& backend, Stream stream) {
  std::unordered_map<std::string_view, size_t> before;
  for (size_t i = 0; previous != nullptr && i < previous->homes.size(); ++i) {
    const state::Block& block = previous->table->blocks()[i];
    if (!block.shared) before[block.name] = i;
  }
  const std::span blocks = table->blocks();
  std::vector<Chunk> homes = shared;
  homes.resize(blocks.size());
  bool zeroed = false;
  for (const bool on_host : {false, true}) {
    std::vector<size_t> homeless;
    std::vector<Heap::Request> requests;
    for (size_t i = 0; i < blocks.size(); ++i) {
      if (blocks[i].on_host != on_host || blocks[i].shared) continue;
      if (blocks[i].name.starts_with(kOwnFolder)) {
        return absl::InvalidArgumentError(
            "the run needs the name " + Quote(blocks[i].name) + "; rename it");
      }
      const auto found = before.find(blocks[i].name);
      const state::Block* old = found == before.end()
                                    ? nullptr
                                    : &previous->table->blocks()[found->second];
      if (old && old->bytes == blocks[i].bytes && old->on_host == on_host) {
        homes[i] = previous->homes[found->second];
        continue;
      }
      homeless.push_back(i);
      requests.push_back(RequestFor(*table, blocks[i], old != nullptr));
    }
    if (requests.empty()) continue;
    ASSIGN_OR_RETURN(Heap* const heap, HeapFor(on_host));
    ASSIGN_OR_RETURN(const std::vector<Chunk> chunks, heap->Allocate(requests));
    for (size_t at = 0; at < chunks.size(); ++at) {
      const state::Block& block = blocks[homeless[at]];
      homes[homeless[at]] = chunks[at];
      // Stale bytes between its tensors could pass for NaNs.
      if (IsCovered(*table, block) || block.bytes == 0) continue;
      if (on_host) {
        std::memset(chunks[at]->data(), 0, block.bytes);
      } else {
        RETURN_IF_ERROR(backend.Zero(chunks[at]->data(), block.bytes, stream));
        zeroed = true;
      }
    }
  }
  if (zeroed) RETURN_IF_ERROR(backend.Synchronize(stream));
  std::vector<char*> data(homes.size());
  std::ranges::transform(homes, data.begin(), checkpoint::DataOf);
  return std::make_shared<Placement>(
      Placement{std::move(table), std::move(homes), std::move(data)});
}

}  // namespace gpumemd::resume
