#include <algorithm>
#include <cstring>

#include "kernels/sparsity/sparsity_kernels.h"

namespace gpumemd::kernels::sparsity {
namespace {

template <typename Body>
void ForEach(uint64_t count, const Body& body) {
  constexpr uint64_t kWorthThreads = 1024;
#pragma omp parallel for schedule(static) if (count >= kWorthThreads)
  for (uint64_t i = 0; i < count; ++i) body(i);
}

// Where groups are adjacent in memory, a word of the mask has one writer.
void MaskWord(const MaskJob& job, uint64_t word) {
  const uint64_t groups = std::min<uint64_t>(8, job.count - word * 8);
  uint32_t bits = 0, largest = 0;
  for (uint64_t group = 0; group < groups; ++group) {
    uint32_t magnitudes[4];
    for (uint64_t i = 0; i < 4; ++i) {
      magnitudes[i] =
          LoadMagnitude(job.weight, job.type, word * 32 + group * 4 + i);
      largest = Larger(largest, magnitudes[i]);
    }
    bits |= Keep1d(magnitudes) << 4 * group;
  }
  job.mask[word] = bits;
  if (largest >= kInfinity) Raise(job.fault);
}

}  // namespace

absl::Status CpuKernels::Mask(const MaskJob& job) const {
  const uint64_t words = (job.size + 31) / 32;
  if (job.pattern == Pattern::k1d && job.channel_stride == 1) {
    ForEach(words, [&job](uint64_t word) { MaskWord(job, word); });
  } else {
    std::memset(job.mask, 0, words * 4);
    ForEach(job.count, job);
  }
  return absl::OkStatus();
}

absl::Status CpuKernels::Run(const Job& job) const {
  std::visit([](const auto& body) { ForEach(body.count, body); }, job);
  return absl::OkStatus();
}

absl::Status CpuKernels::Apply(std::span<const Masked> tensors) const {
  for (const Masked tensor : tensors) {
    ForEach((tensor.size + 7) / 8,
            [tensor](uint64_t byte) { ZeroPruned(tensor, byte); });
  }
  return absl::OkStatus();
}

}  // namespace gpumemd::kernels::sparsity
