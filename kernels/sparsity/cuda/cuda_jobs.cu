#include <algorithm>

#include "kernels/cuda/runtime.h"
#include "kernels/sparsity/sparsity_kernels.h"

namespace gpumemd::kernels::sparsity {
namespace {

constexpr uint32_t kThreads = 256;
// A thread has this many 16-byte loads in flight.
constexpr uint32_t kLoads = 4;
constexpr uint32_t kTileVectors = kThreads * kLoads;
constexpr uint64_t kMaxBlocks = (uint64_t{1} << 31) - 1;

GPUMEMD_PORTABLE bool IsAligned(const void* data) {
  return reinterpret_cast<uintptr_t>(data) % sizeof(uint4) == 0;
}

template <typename Body>
__global__ void ForEach(Body body) {
  const uint64_t step = uint64_t{gridDim.x} * kThreads;
  uint64_t i = uint64_t{blockIdx.x} * kThreads + threadIdx.x;
  for (; i < body.count; i += step) body(i);
}

template <typename Body>
cudaError_t LaunchForEach(const Body& body, cudaStream_t stream) {
  const uint64_t blocks = std::min(body.count / kThreads + 1, kMaxBlocks);
  ForEach<<<blocks, kThreads, 0, stream>>>(body);
  return cudaGetLastError();
}

// Either 16-bit format orders by its bits, so neither is widened.
__device__ uint32_t KeepOfHalves(uint32_t low, uint32_t high,
                                 uint32_t& largest) {
  constexpr uint32_t kMagnitude = 0x7fff0000U;
  const uint32_t a = low << 16 & kMagnitude, b = low & kMagnitude;
  const uint32_t c = high << 16 & kMagnitude, d = high & kMagnitude;
  largest = max(max(largest, max(a, b)), max(c, d));
  return KeepTwo(a, b, c, d);
}

// The 1-D pattern where groups are adjacent and the size is a multiple of 32.
template <bool kHalves>
__global__ void __launch_bounds__(kThreads)
    MaskAdjacent(MaskJob job, uint64_t vectors, uint32_t infinity) {
  const auto* weight = static_cast<const uint4*>(job.weight);
  auto* mask = reinterpret_cast<uint8_t*>(job.mask);
  const uint64_t first = uint64_t{blockIdx.x} * kTileVectors + threadIdx.x;
  uint4 loaded[kLoads];
#pragma unroll
  for (uint32_t k = 0; k < kLoads; ++k) {
    const uint64_t i = first + uint64_t{k} * kThreads;
    loaded[k] = i < vectors ? __ldcs(weight + i) : uint4{};
  }
  uint32_t largest = 0;
#pragma unroll
  for (uint32_t k = 0; k < kLoads; ++k) {
    const uint64_t i = first + uint64_t{k} * kThreads;
    const uint4 v = loaded[k];
    if constexpr (kHalves) {
      const uint32_t bits = KeepOfHalves(v.x, v.y, largest) |
                            KeepOfHalves(v.z, v.w, largest) << 4;
      if (i < vectors) mask[i] = bits;
    } else {
      uint32_t magnitudes[4] = {v.x, v.y, v.z, v.w};
      for (uint32_t& magnitude : magnitudes) {
        magnitude &= 0x7fffffffU;
        largest = max(largest, magnitude);
      }
      const uint32_t bits = Keep1d(magnitudes);
      const uint32_t next = __shfl_down_sync(~0U, bits, 1);
      if (i < vectors && i % 2 == 0) mask[i / 2] = bits | next << 4;
    }
  }
  if (largest >= infinity) Raise(job.fault);
}

// It travels as the kernel's argument, which may have 32 KB, since gradients
// move between steps. So nothing is uploaded, and a graph can capture it.
struct Table {
  static constexpr uint32_t kCapacity = 896;
  uint32_t count;
  uint32_t first_tile[kCapacity];
  Masked tensors[kCapacity];
};

// All ones if bit `bit` is set.
__device__ uint32_t Fill(uint32_t bits, uint32_t bit) {
  return 0U - (bits >> bit & 1U);
}

__device__ uint4 KeepBits(uint4 v, uint32_t bits, uint32_t element_bytes) {
  const auto word = [&](uint32_t k) {
    if (element_bytes != 2) return Fill(bits, element_bytes == 4 ? k : k / 2);
    return __byte_perm(Fill(bits, 2 * k), Fill(bits, 2 * k + 1), 0x7610);
  };
  return {v.x & word(0), v.y & word(1), v.z & word(2), v.w & word(3)};
}

__global__ void __launch_bounds__(kThreads)
    ApplyMasks(const __grid_constant__ Table table) {
  uint32_t low = 0;
  for (uint32_t high = table.count; high - low > 1;) {
    const uint32_t middle = (low + high) / 2;
    (table.first_tile[middle] <= blockIdx.x ? low : high) = middle;
  }
  const Masked tensor = table.tensors[low];
  const uint32_t per_vector = sizeof(uint4) / tensor.element_bytes;
  const uint64_t tile = blockIdx.x - table.first_tile[low];
  const uint64_t begin = tile * kTileVectors * per_vector;
  const uint64_t end = begin + uint64_t{kTileVectors} * per_vector;
  if (end > tensor.size || !IsAligned(tensor.data)) {
    for (uint64_t byte = begin / 8 + threadIdx.x;
         byte * 8 < min(end, tensor.size); byte += kThreads) {
      ZeroPruned(tensor, byte);
    }
    return;
  }
  uint4* data = static_cast<uint4*>(tensor.data) + tile * kTileVectors;
  uint4 loaded[kLoads];
  uint32_t bits[kLoads];
#pragma unroll
  for (uint32_t k = 0; k < kLoads; ++k) {
    const uint32_t i = k * kThreads + threadIdx.x;
    loaded[k] = data[i];
    const uint32_t offset = i * per_vector;
    bits[k] = tensor.mask[(begin + offset) / 8] >> offset % 8;
  }
#pragma unroll
  for (uint32_t k = 0; k < kLoads; ++k) {
    data[k * kThreads + threadIdx.x] =
        KeepBits(loaded[k], bits[k], tensor.element_bytes);
  }
}

}  // namespace

absl::Status CudaKernels::Mask(const MaskJob& job) const {
  return cuda::OnDevice(ordinal, "compute a mask", [&] {
    if (job.pattern != Pattern::k1d || job.channel_stride != 1 ||
        job.size % 32 != 0 || !IsAligned(job.weight)) {
      const cudaError_t error =
          cudaMemsetAsync(job.mask, 0, (job.size + 31) / 32 * 4, stream);
      return error != cudaSuccess ? error : LaunchForEach(job, stream);
    }
    const uint64_t vectors = job.size * SizeOf(job.type) / sizeof(uint4);
    const uint64_t blocks = (vectors + kTileVectors - 1) / kTileVectors;
    const uint32_t infinity =
        job.type == FloatType::kFloat16 ? 0x7c000000U : kInfinity;
    const auto kernel = job.type == FloatType::kFloat32 ? MaskAdjacent<false>
                                                        : MaskAdjacent<true>;
    kernel<<<blocks, kThreads, 0, stream>>>(job, vectors, infinity);
    return cudaGetLastError();
  });
}

absl::Status CudaKernels::Run(const Job& job) const {
  return cuda::OnDevice(ordinal, "convert a sparse tensor", [&] {
    return std::visit(
        [&](const auto& body) { return LaunchForEach(body, stream); }, job);
  });
}

absl::Status CudaKernels::Apply(std::span<const Masked> tensors) const {
  return cuda::OnDevice(ordinal, "apply masks", [&] {
    constexpr uint64_t kTileBytes = kTileVectors * sizeof(uint4);
    cudaError_t error = cudaSuccess;
    while (!tensors.empty() && error == cudaSuccess) {
      Table table;
      table.count = std::min<uint64_t>(tensors.size(), Table::kCapacity);
      uint32_t tiles = 0;
      for (uint32_t i = 0; i < table.count; ++i) {
        const Masked& tensor = table.tensors[i] = tensors[i];
        table.first_tile[i] = tiles;
        tiles +=
            (tensor.size * tensor.element_bytes + kTileBytes - 1) / kTileBytes;
      }
      if (tiles != 0) ApplyMasks<<<tiles, kThreads, 0, stream>>>(table);
      error = cudaGetLastError();
      tensors = tensors.subspan(table.count);
    }
    return error;
  });
}

}  // namespace gpumemd::kernels::sparsity
