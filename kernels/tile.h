// Finding a tile's memory, for CPU and GPU.

#ifndef GPUMEMD_KERNELS_TILE_H_
#define GPUMEMD_KERNELS_TILE_H_

#include <cstdint>

#include "kernels/compact.h"
#include "kernels/step.h"

namespace gpumemd::kernels {

// The first element of tile `index`, which is one of this tensor's.
GPUMEMD_PORTABLE uint64_t TileStart(const TensorEntry& tensor, uint32_t index) {
  return uint64_t{index - tensor.first_tile} * kTileElements;
}

GPUMEMD_PORTABLE uint32_t TileSize(const TensorEntry& tensor, uint64_t start) {
  const uint64_t rest = tensor.size - start;
  return rest < kTileElements ? static_cast<uint32_t>(rest) : kTileElements;
}

// The tile after the tensor's last.
GPUMEMD_PORTABLE uint32_t EndTile(const Step& step, uint32_t tensor) {
  return tensor + 1 < step.tensor_count ? step.tensors[tensor + 1].first_tile
                                        : step.tile_count;
}

GPUMEMD_PORTABLE Dice DiceOf(const TensorEntry& tensor,
                             const TensorDecision& decision) {
  return {tensor.key, static_cast<uint32_t>(decision.step_count)};
}

// The column that a pass has as Element::extra.
template <typename Pass>
GPUMEMD_PORTABLE Column ExtraColumn(const Step& step,
                                    const TensorEntry& tensor) {
  if (!Pass::kUsesWorkspace) return tensor.largest_moment;
  char* base = static_cast<char*>(step.workspace.data);
  const uint64_t offset = tensor.workspace_start * SizeOf(step.workspace.type);
  return {base != nullptr ? base + offset : nullptr, nullptr,
          step.workspace.type};
}

// The part of one tensor's gradient that lies in a range of tiles.
struct GradientSpan {
  const void* source;
  const uint8_t* mask;  // Null if dense.
  uint64_t size;        // 0 if there is nothing to do.
  uint32_t next_tile;
  uint32_t replicas;
  FloatType type;
};

// The span that starts at tile `first`, and ends with its tensor or at `end`.
GPUMEMD_PORTABLE GradientSpan LocateSpan(const Step& step, uint32_t first,
                                         uint32_t end) {
  const uint32_t owner = step.tile_owners[first];
  const TensorEntry& tensor = step.tensors[owner];
  const TensorInput& input = step.inputs[owner];
  const uint64_t start = TileStart(tensor, first);
  const uint64_t room = uint64_t{end - first} * kTileElements;
  const uint64_t size = tensor.size - start < room ? tensor.size - start : room;
  const auto next_tile =
      static_cast<uint32_t>(first + (size + kTileElements - 1) / kTileElements);
  if (input.gradient == nullptr) return {.next_tile = next_tile, .replicas = 1};
  const uint64_t offset = start * SizeOf(tensor.gradient_type);
  return {
      .source = static_cast<const char*>(input.gradient) + offset,
      .mask = input.masked ? tensor.mask + start / 8 : nullptr,
      .size = size,
      .next_tile = next_tile,
      .replicas = tensor.replicas,
      .type = tensor.gradient_type,
  };
}

}  // namespace gpumemd::kernels

#endif  // GPUMEMD_KERNELS_TILE_H_
