#include <omp.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <numeric>
#include <variant>

#include "absl/status/status.h"
#include "kernels/cpu/tile_math.h"
#include "kernels/decide.h"
#include "kernels/kernels.h"
#include "kernels/mask.h"
#include "kernels/tile.h"

namespace gpumemd::kernels {
namespace {

// Waking a thread costs about as much as this many tiles.
constexpr uint64_t kTilesPerThread = 16;

int ThreadsFor(uint64_t tiles) {
  const uint64_t most = omp_get_max_threads();
  return static_cast<int>(
      std::clamp<uint64_t>(tiles / kTilesPerThread, 1, most));
}

double ScanPart(const Step& step, uint32_t part) {
  const auto factor = static_cast<float>(UnscaleFactor(step));
  const uint32_t end = NormPartStart(step, part + 1);
  double sum = 0;
  for (uint32_t tile = NormPartStart(step, part); tile < end;) {
    const GradientSpan span = LocateSpan(step, tile, end);
    const TileSums sums = cpu::SumSpan(span, factor);
    sum += sums.first / span.replicas;
    if (step.scan_sums_by_tile) {
      step.tile_sums[tile] = sums;
      std::fill(step.tile_sums + tile + 1, step.tile_sums + span.next_tile,
                TileSums{});
    }
    tile = span.next_tile;
  }
  return sum;
}

void Scan(const Step& step) {
  const uint32_t parts = NormParts(step);
#pragma omp parallel for num_threads(ThreadsFor(step.tile_count))
  for (uint32_t part = 0; part < parts; ++part) {
    step.norm_parts[part] = ScanPart(step, part);
  }
}

double SumParts(const Step& step, uint32_t parts) {
  return std::accumulate(step.norm_parts, step.norm_parts + parts, 0.0);
}

void SumTensors(const Step& step) {
  for (uint32_t i = 0; i < step.tensor_count; ++i) {
    TileSums sums = {};
    for (uint32_t tile = step.tensors[i].first_tile; tile < EndTile(step, i);
         ++tile) {
      sums = Combine(step, sums, step.tile_sums[tile]);
    }
    StoreTensorSums(step, i, sums);
  }
}

void Decide(const Step& step) {
  const Verdict verdict = Judge(step, SumParts(step, PartsToJudge(step)));
  Report(step, verdict);
  for (uint32_t i = 0; i < step.tensor_count; ++i) {
    DecideTensor(step, verdict, i);
  }
}

class CpuKernels final : public Kernels {
 public:
  absl::Status Run(Pass pass, const Step& step, Stream) const override {
    switch (pass) {
      case Pass::kScan:
        Scan(step);
        break;
      case Pass::kTotal:
        *step.total = FoundInf(step) ? NAN : SumParts(step, NormParts(step));
        break;
      case Pass::kLargest: {
        const double* each = step.tensor_sums + step.tensor_count;
        *step.total = 0;
        for (uint32_t i = 0; i < step.tensor_count; ++i) {
          *step.total = Larger(*step.total, each[i]);
        }
        break;
      }
      case Pass::kSumTensors:
        SumTensors(step);
        break;
      case Pass::kDecide:
        Decide(step);
        break;
      case Pass::kAdapt:
        for (uint32_t i = 0; i < step.tensor_count; ++i) AdaptTensor(step, i);
    }
    return absl::OkStatus();
  }

  absl::Status Update(const AnyPass& pass, const Step& step,
                      Stream) const override {
    const Range& range = step.range;
    if (std::visit([](auto each) { return each.kWritesWeight; }, pass)) {
      for (uint32_t i = range.first_tensor; i < range.end_tensor; ++i) {
        CountStep(step, i);
      }
    }
#pragma omp parallel for num_threads( \
        ThreadsFor(range.end_tile - range.first_tile))
    for (uint32_t index = range.first_tile; index < range.end_tile; ++index) {
      if (!step.decisions[step.tile_owners[index]].active) continue;
      cpu::UpdateTile(pass, step, index);
    }
    return absl::OkStatus();
  }

  absl::Status SetMask(const TensorEntry& tensor, const uint8_t* mask,
                       Stream) const override {
    const uint64_t bytes = (tensor.size + 7) / 8;
#pragma omp parallel for num_threads(ThreadsFor(tensor.size / kTileElements))
    for (uint64_t byte = 0; byte < bytes; ++byte) {
      SetMaskByte(tensor, mask, byte);
    }
    return absl::OkStatus();
  }

  absl::Status Axpby(const Step& sizes, const AxpbyInput& input,
                     Stream) const override {
    const float a = FactorOfX(input);
    if (input.norm != nullptr && a == 1) return absl::OkStatus();
    bool finite = true;
#pragma omp parallel for num_threads(ThreadsFor(sizes.tile_count)) \
    reduction(& : finite)
    for (uint32_t tile = 0; tile < sizes.tile_count; ++tile) {
      const uint32_t owner = sizes.tile_owners[tile];
      const uint64_t start = TileStart(sizes.tensors[owner], tile);
      finite &=
          cpu::AxpbyTile(input.operands[owner], a, static_cast<float>(input.b),
                         start, TileSize(sizes.tensors[owner], start));
    }
    if (!finite && input.overflow != nullptr) *input.overflow = 1;
    return absl::OkStatus();
  }

  absl::Status UpdateLossScale(LossScale* state,
                               const LossScaleOptions& options,
                               Stream) const override {
    *state = NextLossScale(*state, options);
    return absl::OkStatus();
  }
};

}  // namespace

std::unique_ptr<Kernels> MakeCpuKernels() {
  return std::make_unique<CpuKernels>();
}

}  // namespace gpumemd::kernels
