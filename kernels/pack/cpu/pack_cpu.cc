#include <array>
#include <cstring>
#include <vector>

#include "kernels/pack/element.h"
#include "kernels/pack/pack.h"

namespace gpumemd::kernels {
namespace {

constexpr uint64_t kTile = 4096;
// Under this many tiles, waking threads costs more than it saves.
constexpr size_t kParallelTiles = 64;

template <typename Math>
void Convert(const PackRange& tile) {
  std::array<Math, kTile> values;
  const uint64_t count = tile.count;
  const Math divisor = tile.divisor;
  pack::WithPackFormat<Math>(tile.source_type, [&]<typename Format>(Format) {
    const auto* from = static_cast<const Format::Storage*>(tile.source);
    for (uint64_t i = 0; i < count; ++i) {
      values[i] = Format::Widen(from[i]) / divisor;
    }
  });
  pack::WithPackFormat<Math>(
      tile.destination_type, [&]<typename Format>(Format) {
        auto* to = static_cast<Format::Storage*>(tile.destination);
        if (tile.add) {
          for (uint64_t i = 0; i < count; ++i)
            values[i] += Format::Widen(to[i]);
        }
        for (uint64_t i = 0; i < count; ++i) {
          to[i] = pack::NarrowTo<Format>(values[i]);
        }
      });
}

void PackTile(const PackRange& tile) {
  const uint64_t bytes = tile.count * pack::BytesOf(tile.destination_type);
  if (tile.source == nullptr) {
    std::memset(tile.destination, 0, bytes);
  } else if (pack::CopiesBits(tile)) {
    std::memcpy(tile.destination, tile.source, bytes);
  } else if (pack::NeedsFloat64(tile)) {
    Convert<double>(tile);
  } else {
    Convert<float>(tile);
  }
}

}  // namespace

void PackOnCpu(std::span<const PackRange> ranges) {
  std::vector<PackRange> tiles;
  for (const PackRange& range : ranges) {
    if (pack::ChangesNothing(range)) continue;
    for (uint64_t first = 0; first < range.count; first += kTile) {
      tiles.push_back(pack::Slice(range, first, kTile));
    }
  }
#pragma omp parallel for schedule(static) if (tiles.size() >= kParallelTiles)
  for (const PackRange& tile : tiles) PackTile(tile);
}

void MeanOfRowsOnCpu(const void* source, int rows, uint64_t count, void* mean) {
  for (uint64_t i = 0; i < count; ++i) {
    static_cast<uint16_t*>(mean)[i] = pack::MeanOfColumn(
        static_cast<const uint16_t*>(source) + i, rows, count);
  }
}

}  // namespace gpumemd::kernels
