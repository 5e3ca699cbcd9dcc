// How a grid's threads divide a tensor, so that each keeps its channels from
// first to last. Positions count vectors: what one access moves.

#ifndef GPUMEMD_KERNELS_BATCH_NORM_CUDA_WALK_CUH_
#define GPUMEMD_KERNELS_BATCH_NORM_CUDA_WALK_CUH_

#include <algorithm>
#include <bit>
#include <cstdint>

#include "kernels/batch_norm/formulas.h"

namespace gpumemd::kernels::batch_norm {

constexpr int kThreads = 256;
constexpr int kWarp = 32;

// By planes, a block has a part of one channel. By columns, the tensor is a
// matrix of `outer` rows, and a block has some rows of `lanes` vectors: for
// channels-last, and for planes that are small or split a vector.
struct Walk {
  bool by_columns;
  int lanes;  // A power of two up to kWarp; 1 by planes.
  int64_t tiles;
  int64_t parts;
  int64_t columns_per_channel;
  int64_t row;    // The length of a row.
  int64_t plane;  // The length of a plane; 1 by columns.
  int64_t end;
  int64_t stride;  // From a thread's vector to its next, within a plane.
  int64_t stride_in_plane;

  struct Column {
    int64_t channel;
    int64_t of_channel;
  };
  // By columns: whose is a row's `element`.
  __device__ Column Locate(int64_t element) const {
    if (columns_per_channel == 1) return {element, 0};
    const int64_t channel = element / columns_per_channel;
    return {channel, element - channel * columns_per_channel};
  }
};

struct Tuning {
  int64_t blocks;              // To aim for.
  int lanes;                   // At most, for channels-last.
  int64_t vectors_per_thread;  // At least.
};

inline bool ByColumns(const Shape& shape, int width) {
  return shape.inner < 64 || (shape.inner % width != 0 && shape.inner <= 256);
}

inline bool Divides(const Shape& shape, int width) {
  if (shape.inner == 0) return width == 1;
  const int64_t length =
      ByColumns(shape, width) ? shape.channels * shape.inner : shape.inner;
  return length % width == 0;
}

// `width` is the elements in a vector, and Divides the shape.
inline Walk PlanWalk(Shape shape, int width, const Tuning& tuning) {
  if (shape.inner == 0) shape = {0, shape.channels, 1};
  Walk walk = {.by_columns = ByColumns(shape, width),
               .lanes = 1,
               .tiles = shape.channels,
               .columns_per_channel = 1,
               .row = shape.channels * shape.inner / width,
               .plane = shape.inner / width};
  walk.end = shape.outer * walk.row;
  if (walk.by_columns) {
    const int most = shape.inner == 1 && width > 1 ? tuning.lanes : kWarp;
    walk.lanes = static_cast<int>(
        std::bit_ceil<uint64_t>(std::min<int64_t>(walk.row, most)));
    walk.tiles = CeilDivide(walk.row, walk.lanes);
    walk.columns_per_channel = shape.inner;
    walk.plane = 1;
  }
  const int64_t along = kThreads / walk.lanes;
  const int64_t worthwhile =
      CeilDivide(shape.outer * walk.plane, along * tuning.vectors_per_thread);
  walk.parts =
      std::max<int64_t>(1, std::min(tuning.blocks / walk.tiles, worthwhile));
  const int64_t threads = walk.parts * along;
  walk.stride_in_plane = threads % walk.plane;
  walk.stride = threads / walk.plane * walk.row + walk.stride_in_plane;
  return walk;
}

// One thread's way through the tensor. The grid is [tiles, parts].
class Cursor {
 public:
  __device__ explicit Cursor(const Walk& walk) {
    const int shift = __ffs(walk.lanes) - 1;
    const uint32_t nth = (blockIdx.y * kThreads + threadIdx.x) >> shift;
    column_ = (int64_t{blockIdx.x} << shift) + (threadIdx.x & (walk.lanes - 1));
    const uint32_t planes =
        nth < walk.plane ? 0 : nth / static_cast<uint32_t>(walk.plane);
    in_plane_ = nth - planes * walk.plane;
    at_ = planes * walk.row + column_ * walk.plane + in_plane_;
    if (column_ >= walk.row) at_ = walk.end;
  }

  __device__ int64_t at() const { return at_; }
  __device__ void Advance(const Walk& walk) {
    at_ += walk.stride;
    in_plane_ += walk.stride_in_plane;
    if (in_plane_ >= walk.plane) {
      in_plane_ -= walk.plane;
      at_ += walk.row - walk.plane;
    }
  }

  // Fills `values` with read(channel) for each element of the thread's vectors.
  template <typename T, int kWidth, typename Read>
  __device__ void ReadChannels(const Walk& walk, Read read,
                               T (&values)[kWidth]) const {
    if (!walk.by_columns) {
      const T value = read(column_);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) values[i] = value;
      return;
    }
    auto [channel, column] = walk.Locate(column_ * kWidth);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      values[i] = read(channel);
      if (++column == walk.columns_per_channel) {
        column = 0;
        ++channel;
      }
    }
  }

 private:
  int64_t column_;  // By planes, the channel.
  int64_t in_plane_;
  int64_t at_;
};

// Calls load(at) for kDepth positions before use(at, loaded) for any of them,
// to keep that many accesses in flight.
template <int kDepth, typename Load, typename Use>
__device__ __forceinline__ void Traverse(const Walk& walk, Cursor cursor,
                                         Load load, Use use) {
  while (cursor.at() < walk.end) {
    int64_t at[kDepth];
    decltype(load(int64_t{})) loaded[kDepth];
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      at[i] = cursor.at();
      if (at[i] < walk.end) loaded[i] = load(at[i]);
      cursor.Advance(walk);
    }
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      if (at[i] < walk.end) use(at[i], loaded[i]);
    }
  }
}

}  // namespace gpumemd::kernels::batch_norm

#endif  // GPUMEMD_KERNELS_BATCH_NORM_CUDA_WALK_CUH_
