#include "kernels/cuda/runtime.h"
#include "kernels/sparsity/sparsity_kernels.h"

namespace gpumemd::kernels::sparsity {
namespace {

constexpr uint32_t kWarp = 32;
constexpr uint32_t kWarps = 4;
// A warp scores kTile x kTile pairs of groups.
constexpr uint32_t kTile = 8;

__device__ uint32_t WarpSum(uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_add_sync(~0U, value);
#else
  for (int step = 16; step > 0; step /= 2) {
    value += __shfl_xor_sync(~0U, value, step);
  }
  return value;
#endif
}

__device__ uint32_t AddDistance(uint32_t a, uint32_t b, uint32_t sum) {
  asm("vabsdiff4.u32.u32.u32.add %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  return sum;
}

__device__ uint32_t AddDistance(uint4 a, uint4 b, uint32_t sum) {
  sum = AddDistance(a.y, b.y, AddDistance(a.x, b.x, sum));
  return AddDistance(a.w, b.w, AddDistance(a.z, b.z, sum));
}

__device__ uint32_t Median(uint32_t a, uint32_t b, uint32_t c) {
  return __vmaxu4(__vminu4(a, b), __vminu4(__vmaxu4(a, b), c));
}

__device__ uint4& At(const uint8_t* bytes) {
  return *reinterpret_cast<uint4*>(const_cast<uint8_t*>(bytes));
}

// A warp for each group: settles the round before, and puts up a column.
__global__ void PutUp(Exchange exchange, uint64_t round, bool settle) {
  const uint32_t group = blockIdx.x, lane = threadIdx.x;
  if (settle && lane == 0) Settle(exchange, round - 1, group);
  __syncwarp();
  const uint64_t key = KeyOf(exchange, round, group);
  uint32_t members[4];
  for (uint32_t i = 0; i < 4; ++i) {
    members[i] = exchange.order[4 * group + (SlotOf(key) + i) % 4];
  }
  uint8_t* lot = exchange.Lot(group);
  uint32_t distance = 0;
  for (uint32_t at = lane * 16; at < exchange.pitch; at += kWarp * 16) {
    const uint4 own = At(exchange.Column(members[0]) + at);
    const uint4 a = At(exchange.Column(members[1]) + at);
    const uint4 b = At(exchange.Column(members[2]) + at);
    const uint4 c = At(exchange.Column(members[3]) + at);
    const uint4 median = {Median(a.x, b.x, c.x), Median(a.y, b.y, c.y),
                          Median(a.z, b.z, c.z), Median(a.w, b.w, c.w)};
    At(lot + at) = median;
    At(lot + exchange.pitch + at) = own;
    distance = AddDistance(median, own, distance);
  }
  distance = WarpSum(distance);
  if (lane != 0) return;
  exchange.BidsOf(round)[group] = {key, 0, members[0],
                                   static_cast<int32_t>(distance)};
}

// Lanes share out the rows. Past the last group, it repeats.
__global__ void __launch_bounds__(kWarps* kWarp)
    Score(Exchange exchange, uint64_t round) {
  const uint32_t lane = threadIdx.x, last = exchange.groups - 1;
  const uint32_t i = (blockIdx.y * kWarps + threadIdx.y) * kTile;
  const uint32_t j = blockIdx.x * kTile;
  if (i > j) return;
  const uint32_t pitch = exchange.pitch;
  uint32_t sums[kTile * kTile] = {};
  for (uint32_t at = lane * 16; at < 2 * pitch; at += kWarp * 16) {
    const uint32_t opposite = at < pitch ? at + pitch : at - pitch;
    uint4 own[kTile], other[kTile];
#pragma unroll
    for (uint32_t k = 0; k < kTile; ++k) {
      own[k] = __ldg(&At(exchange.Lot(min(i + k, last)) + at));
      other[k] = __ldg(&At(exchange.Lot(min(j + k, last)) + opposite));
    }
#pragma unroll
    for (uint32_t k = 0; k < kTile * kTile; ++k) {
      sums[k] = AddDistance(own[k / kTile], other[k % kTile], sums[k]);
    }
  }
  uint32_t mine[kTile * kTile / kWarp] = {};
#pragma unroll
  for (uint32_t k = 0; k < kTile * kTile; ++k) {
    const uint32_t total = WarpSum(sums[k]);
    if (k % kWarp == lane) mine[k / kWarp] = total;
  }
#pragma unroll
  for (uint32_t k = 0; k < kTile * kTile / kWarp; ++k) {
    const uint32_t pair = k * kWarp + lane;
    const uint32_t a = i + pair / kTile, b = j + pair % kTile;
    if (a >= b || b > last) continue;
    Offer(exchange.BidsOf(round), exchange.temperature, a, b,
          static_cast<int32_t>(mine[k]));
  }
}

__global__ void SettleLast(Exchange exchange, uint64_t round) {
  Settle(exchange, round, blockIdx.x);
}

}  // namespace

absl::Status CudaKernels::Play(const Exchange& exchange, uint64_t first,
                               uint64_t count) const {
  if (count == 0) return absl::OkStatus();
  const uint32_t tiles = (exchange.groups + kTile - 1) / kTile;
  const dim3 grid(tiles, (tiles + kWarps - 1) / kWarps);
  return cuda::OnDevice(ordinal, "search for a channel order", [&] {
    for (uint64_t round = first; round < first + count; ++round) {
      PutUp<<<exchange.groups, kWarp, 0, stream>>>(exchange, round,
                                                   round != first);
      Score<<<grid, dim3(kWarp, kWarps), 0, stream>>>(exchange, round);
    }
    SettleLast<<<exchange.groups, 1, 0, stream>>>(exchange, first + count - 1);
    return cudaGetLastError();
  });
}

}  // namespace gpumemd::kernels::sparsity
