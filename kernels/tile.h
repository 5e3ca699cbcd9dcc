// Finding a tile's memory, for CPU and GPU.

#ifndef GPUMEMD_KERNELS_TILE_H_
#define GPUMEMD_KERNELS_TILE_H_

#include <cstdint>

#include "kernels/step.h"

namespace gpumemd::kernels {

struct Tile {
  void* weight;
  const void* gradient;
  float* first_moment;
  float* second_moment;
  const uint8_t* mask;  // Null if dense.
  Adam::Coefficients coefficients;
  uint32_t size;  // 0 if there is nothing to do.
  FloatType type;
};

// `owner` is step.tile_owners[index].
GPUMEMD_PORTABLE Tile LocateTile(const Step& step, uint32_t index,
                                 uint32_t owner) {
  const TensorEntry tensor = step.tensors[owner];
  const TensorDecision decision = step.decisions[owner];
  const void* gradient = tensor.kept_gradient;
  if (gradient == nullptr) gradient = step.inputs[owner].gradient;
  if (!decision.active) return {};
  const uint64_t start = uint64_t{index - tensor.first_tile} * kTileElements;
  const uint64_t offset = start * SizeOf(tensor.type);
  const uint64_t rest = tensor.size - start;
  return {
      .weight = static_cast<char*>(tensor.weight) + offset,
      .gradient = static_cast<const char*>(gradient) + offset,
      .first_moment = tensor.first_moment + start,
      .second_moment = tensor.second_moment + start,
      .mask = decision.masked ? tensor.mask + start / 8 : nullptr,
      .coefficients = decision.coefficients,
      .size =
          rest < kTileElements ? static_cast<uint32_t>(rest) : kTileElements,
      .type = tensor.type,
  };
}

// The part of one tensor's gradient that lies in a range of tiles.
struct GradientSpan {
  const void* source;
  void* copy;           // Null if it need not be copied.
  const uint8_t* mask;  // Null if dense.
  uint64_t size;        // 0 if there is nothing to do.
  uint32_t next_tile;
  FloatType type;
};

// The span that starts at tile `first`, and ends with its tensor or at `end`.
GPUMEMD_PORTABLE GradientSpan LocateSpan(const Step& step, uint32_t first,
                                         uint32_t end) {
  const uint32_t owner = step.tile_owners[first];
  const TensorEntry& tensor = step.tensors[owner];
  const TensorInput& input = step.inputs[owner];
  const uint64_t start = uint64_t{first - tensor.first_tile} * kTileElements;
  const uint64_t room = uint64_t{end - first} * kTileElements;
  const uint64_t size = tensor.size - start < room ? tensor.size - start : room;
  const auto next_tile =
      static_cast<uint32_t>(first + (size + kTileElements - 1) / kTileElements);
  const bool copy =
      tensor.kept_gradient != nullptr && tensor.kept_gradient != input.gradient;
  if (input.gradient == nullptr || (!copy && step.max_norm <= 0)) {
    return {.next_tile = next_tile};
  }
  const uint64_t offset = start * SizeOf(tensor.type);
  return {
      .source = static_cast<const char*>(input.gradient) + offset,
      .copy =
          copy ? static_cast<char*>(tensor.kept_gradient) + offset : nullptr,
      .mask = input.masked ? tensor.mask + start / 8 : nullptr,
      .size = size,
      .next_tile = next_tile,
      .type = tensor.type,
  };
}

}  // namespace gpumemd::kernels

#endif  // GPUMEMD_KERNELS_TILE_H_
