#include <algorithm>

#include "kernels/digest/digest.h"

namespace gpumemd::kernels::cuda {
namespace {

// What atomicAdd takes.
using Sum = unsigned long long;  // NOLINT(google-runtime-int)

constexpr unsigned kThreads = 256;
constexpr unsigned kBlocksPerExtent = 128;

// Small enough for a kernel's parameters.
struct Batch {
  static constexpr size_t kSize = 240;
  Extent extents[kSize];
};

__global__ void Digests(const __grid_constant__ Batch batch, Sum* sums) {
  const Extent extent = batch.extents[blockIdx.y];
  const uint64_t first = uint64_t{blockIdx.x} * kThreads;
  if (8 * first >= extent.bytes) return;
  Sum sum = DigestShare(extent.data, first + threadIdx.x, extent.bytes,
                        uint64_t{kBlocksPerExtent} * kThreads);
  for (int lanes = 16; lanes > 0; lanes /= 2) {
    sum += __shfl_down_sync(~0U, sum, lanes);
  }
  if (threadIdx.x % 32 == 0) atomicAdd(&sums[blockIdx.y], sum);
}

}  // namespace

void LaunchDigests(std::span<const Extent> extents, uint64_t* sums,
                   Stream stream) {
  for (size_t at = 0; at < extents.size(); at += Batch::kSize) {
    const unsigned count = std::min(Batch::kSize, extents.size() - at);
    Batch batch;
    std::copy_n(&extents[at], count, batch.extents);
    Digests<<<dim3(kBlocksPerExtent, count), kThreads, 0, stream>>>(
        batch, reinterpret_cast<Sum*>(sums + at));
  }
}

}  // namespace gpumemd::kernels::cuda
