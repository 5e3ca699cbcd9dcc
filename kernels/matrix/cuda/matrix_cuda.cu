#include <algorithm>
#include <cstdint>
#include <cub/block/block_reduce.cuh>

#include "kernels/cuda/launch.h"
#include "kernels/cuda/quad.cuh"
#include "kernels/matrix/cuda/triangle.cuh"
#include "kernels/matrix/matrix_kernels.h"

namespace gpumemd::kernels::matrix {
namespace {

using cuda::Launch;
using Octet = cuda::Pack<uint16_t, 8>;

constexpr uint32_t kThreads = 256;
static_assert(kThreads == Normalization::kParts);
// The octets that a thread loads before it uses one.
constexpr uint32_t kDepth = 4;

__device__ __forceinline__ Octet LoadOctet(const uint16_t* address) {
  return BitCast<Octet>(__ldcg(reinterpret_cast<const uint4*>(address)));
}

__device__ __forceinline__ void StoreOctet(uint16_t* address, Octet octet) {
  __stcg(reinterpret_cast<uint4*>(address), BitCast<uint4>(octet));
}

// Calls body(value) for this thread's elements of matrix blockIdx.y. With
// kWrites, it stores what `body` leaves there.
template <bool kWrites, typename Body>
__device__ __forceinline__ void ForEachElement(const Batch& batch, Body body) {
  auto* values = static_cast<uint16_t*>(batch.data) + blockIdx.y * batch.stride;
  const uint64_t size = uint64_t{batch.rows} * batch.columns;
  const uint64_t whole = size / 8 * 8;
  const uint64_t step = uint64_t{gridDim.x} * kThreads * 8;
  const uint64_t thread = blockIdx.x * kThreads + threadIdx.x;
  for (uint64_t at = thread * 8; at < whole; at += kDepth * step) {
    Octet octets[kDepth];
#pragma unroll
    for (uint32_t i = 0; i < kDepth; ++i) {
      if (at + i * step < whole) octets[i] = LoadOctet(values + at + i * step);
    }
#pragma unroll
    for (uint32_t i = 0; i < kDepth; ++i) {
      if (at + i * step >= whole) break;
#pragma unroll
      for (uint16_t& value : octets[i].values) body(value);
      if (kWrites) StoreOctet(values + at + i * step, octets[i]);
    }
  }
  if (whole + thread < size) body(values[whole + thread]);
}

// Valid in thread 0.
__device__ __forceinline__ double BlockSum(double value) {
  using Reduce = cub::BlockReduce<double, kThreads>;
  __shared__ Reduce::TempStorage storage;
  return Reduce(storage).Sum(value);
}

__global__ void __launch_bounds__(kThreads) SquaresKernel(Normalization job) {
  float squares = 0;
  ForEachElement<false>(job.matrices, [&](uint16_t bits) {
    squares = fmaf(BFloat16::Widen(bits), BFloat16::Widen(bits), squares);
  });
  const double sum = BlockSum(squares);
  if (threadIdx.x == 0) job.scratch[blockIdx.y * kThreads + blockIdx.x] = sum;
}

// It has the grid of SquaresKernel.
__global__ void __launch_bounds__(kThreads) ScaleKernel(Normalization job) {
  __shared__ float shared_factor;
  const double* parts = job.scratch + uint64_t{blockIdx.y} * kThreads;
  const double sum = BlockSum(threadIdx.x < gridDim.x ? parts[threadIdx.x] : 0);
  if (threadIdx.x == 0) {
    const double divisor =
        sqrt(sum) < job.least_norm ? job.least_norm : sqrt(sum);
    shared_factor = static_cast<float>(divisor == 0 ? 0 : job.target / divisor);
  }
  __syncthreads();
  const float factor = shared_factor;
  ForEachElement<true>(job.matrices, [&](uint16_t& bits) {
    bits = Float16::Narrow(BFloat16::Widen(bits) * factor);
  });
}

constexpr uint32_t kSide = 64;

// A block has one square of the lower triangle, and writes it and its image.
// Rows are padded to whole octets.
__global__ void __launch_bounds__(kThreads) MirrorKernel(Mirroring job) {
  // The padding spreads a column over the banks.
  __shared__ uint16_t square[kSide][kSide + 2];
  constexpr uint32_t kRounds = kSide * kSide / 8 / kThreads;
  const Batch& batch = job.matrices;
  const uint2 place = InTriangle(blockIdx.x);
  const uint32_t top = place.x * kSide;
  const uint32_t left = place.y * kSide;
  const uint64_t base = blockIdx.y * batch.stride;
  auto* values = static_cast<uint16_t*>(batch.data) + base;
  const uint32_t first = threadIdx.x % (kSide / 8) * 8;
  const auto row_of = [](uint32_t round) {
    return (round * kThreads + threadIdx.x) / (kSide / 8);
  };
  const auto inside = [&](uint32_t row, uint32_t column) {
    return row < batch.rows && column < batch.rows;
  };
  const bool adds = job.addend != nullptr;

  Octet octets[kRounds] = {};
  Octet added[kRounds] = {};
#pragma unroll
  for (uint32_t round = 0; round < kRounds; ++round) {
    if (!inside(top + row_of(round), left + first)) continue;
    const uint64_t at =
        uint64_t{top + row_of(round)} * batch.leading + left + first;
    octets[round] = LoadOctet(values + at);
    if (!adds) continue;
    added[round] =
        LoadOctet(static_cast<const uint16_t*>(job.addend) + base + at);
  }
#pragma unroll
  for (uint32_t round = 0; round < kRounds; ++round) {
    const uint32_t row = row_of(round);
#pragma unroll
    for (uint32_t i = 0; i < 8; ++i) {
      uint16_t& value = octets[round].values[i];
      const float diagonal = top + row == left + first + i ? job.diagonal : 0;
      value = Float16::Narrow(fmaf(job.factor,
                                   Float16::Widen(added[round].values[i]),
                                   Float16::Widen(value) + diagonal));
      square[row][first + i] = value;
    }
    if (adds && top != left && inside(top + row, left + first)) {
      StoreOctet(values + uint64_t{top + row} * batch.leading + left + first,
                 octets[round]);
    }
  }
  __syncthreads();
#pragma unroll
  for (uint32_t round = 0; round < kRounds; ++round) {
    const uint32_t row = row_of(round);
    if (!inside(left + row, top + first)) continue;
    Octet image;
#pragma unroll
    for (uint32_t i = 0; i < 8; ++i) {
      const bool own = top == left && first + i <= row;
      image.values[i] = own ? square[row][first + i] : square[first + i][row];
    }
    StoreOctet(values + uint64_t{left + row} * batch.leading + top + first,
               image);
  }
}

__global__ void ListKernel(TriangleListing job) {
  const uint32_t blocks = job.blocks_across * (job.blocks_across + 1) / 2;
  const uint32_t index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= job.count * blocks) return;
  const uint2 place = InTriangle(index % blocks);
#pragma unroll
  for (uint32_t i = 0; i < 3; ++i) {
    const TriangleOperand& operand = job.operands[i];
    job.addresses[i * job.count * blocks + index] =
        static_cast<char*>(operand.data) + index / blocks * operand.stride +
        place.x * operand.row_step + place.y * operand.column_step;
  }
}

uint32_t CountOf(uint64_t items, uint64_t each) {
  return static_cast<uint32_t>((items + each - 1) / each);
}

}  // namespace

absl::Status Normalize(int ordinal, const Normalization& job, Stream stream) {
  const Batch& batch = job.matrices;
  // It depends on the shape alone, so a matrix gets the same bits in any batch.
  const uint32_t parts = std::min(CountOf(uint64_t{batch.rows} * batch.columns,
                                          uint64_t{kThreads} * 8 * kDepth),
                                  Normalization::kParts);
  const cuda::LaunchGrid grid = {{parts, batch.count}, kThreads, stream};
  absl::Status status =
      Launch(ordinal, "measure the matrices", SquaresKernel, grid, job);
  if (!status.ok()) return status;
  return Launch(ordinal, "scale the matrices", ScaleKernel, grid, job);
}

absl::Status Mirror(int ordinal, const Mirroring& job, Stream stream) {
  const uint32_t across = CountOf(job.matrices.rows, kSide);
  return Launch(
      ordinal, "mirror the matrices", MirrorKernel,
      {{across * (across + 1) / 2, job.matrices.count}, kThreads, stream}, job);
}

absl::Status ListTriangle(int ordinal, const TriangleListing& job,
                          Stream stream) {
  const uint32_t blocks = job.blocks_across * (job.blocks_across + 1) / 2;
  return Launch(
      ordinal, "list a product's blocks", ListKernel,
      {CountOf(uint64_t{job.count} * blocks, kThreads), kThreads, stream}, job);
}

}  // namespace gpumemd::kernels::matrix
