#include <omp.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <memory>
#include <numeric>

#include "absl/status/status.h"
#include "kernels/cpu/tile_math.h"
#include "kernels/decide.h"
#include "kernels/kernels.h"
#include "kernels/prune.h"
#include "kernels/tile.h"

namespace gpumemd::kernels {
namespace {

// Waking a thread costs about as much as this many tiles.
constexpr uint64_t kTilesPerThread = 16;

int ThreadsFor(uint64_t tiles) {
  const uint64_t most = std::min<uint64_t>(omp_get_max_threads(), kLogWriters);
  return static_cast<int>(
      std::clamp<uint64_t>(tiles / kTilesPerThread, 1, most));
}

// A killed thread's stores are a prefix of those that it was compiled to make,
// so only the compiler has to be held to their order.
void StoreInOrder(uint64_t& word, uint64_t value) {
  std::atomic_signal_fence(std::memory_order_seq_cst);
  std::atomic_ref(word).store(value, std::memory_order_release);
  std::atomic_signal_fence(std::memory_order_seq_cst);
}

Tile Locate(const Step& step, uint32_t index) {
  return LocateTile(step, index, step.tile_owners[index]);
}

void UpdateTiles(const Step& step, const RedoLog& log, int thread,
                 int threads) {
  const auto boundary = [&](int i) {
    return static_cast<uint32_t>(uint64_t{step.tile_count} * i / threads);
  };
  LogWriter* writer = log.writers != nullptr ? log.writers + thread : nullptr;
  uint32_t slot = 0;
  const uint32_t end = boundary(thread + 1);
  for (uint32_t index = boundary(thread); index < end; ++index) {
    const Tile tile = Locate(step, index);
    if (tile.size == 0) continue;
    if (writer == nullptr) {
      cpu::UpdateInPlace(tile);
    } else if (log.done[index] == 0) {
      cpu::UpdateInto(tile, writer->slots[slot]);
      StoreInOrder(writer->cursor, LogCursor(log.owner, index, slot));
      log.done[index] = 1;
      cpu::WriteBack(writer->slots[slot], tile);
      slot ^= 1;
    }
  }
  if (writer != nullptr) StoreInOrder(writer->cursor, 0);
}

double ScanPart(const Step& step, uint32_t part) {
  const auto factor = static_cast<float>(UnscaleFactor(step));
  const uint32_t end = NormPartStart(step, part + 1);
  double sum = 0;
  for (uint32_t tile = NormPartStart(step, part); tile < end;) {
    const GradientSpan span = LocateSpan(step, tile, end);
    if (span.copy != nullptr) {
      std::memcpy(span.copy, span.source, span.size * SizeOf(span.type));
    }
    if (step.max_norm > 0) sum += cpu::SquaredNorm(span, factor);
    tile = span.next_tile;
  }
  return sum;
}

class CpuKernels final : public Kernels {
 public:
  absl::Status Scan(const Step& step, Stream) const override {
    const uint32_t parts = NormParts(step);
#pragma omp parallel for num_threads(ThreadsFor(step.tile_count))
    for (uint32_t part = 0; part < parts; ++part) {
      step.norm_parts[part] = ScanPart(step, part);
    }
    return absl::OkStatus();
  }

  absl::Status Decide(const Step& step, Stream) const override {
    const uint32_t parts = step.max_norm > 0 ? NormParts(step) : 0;
    const Verdict verdict = Judge(
        step, std::accumulate(step.norm_parts, step.norm_parts + parts, 0.0));
    Report(step, verdict);
    for (uint32_t i = 0; i < step.tensor_count; ++i) {
      DecideTensor(step, verdict, i);
    }
    return absl::OkStatus();
  }

  absl::Status Update(const Step& step, const RedoLog& log,
                      Stream) const override {
    for (uint32_t i = 0; i < step.tensor_count; ++i) CountStep(step, i);
#pragma omp parallel num_threads(ThreadsFor(step.tile_count))
    UpdateTiles(step, log, omp_get_thread_num(), omp_get_num_threads());
    return absl::OkStatus();
  }

  absl::Status Replay(const Step& step, const RedoLog& log,
                      Stream) const override {
    for (uint32_t i = 0; i < kLogWriters; ++i) {
      LogWriter& writer = log.writers[i];
      if (!CursorIsOf(writer.cursor, log.owner)) continue;
      const uint32_t index = CursorTile(writer.cursor);
      if (index >= step.tile_count) continue;
      cpu::WriteBack(writer.slots[CursorSlot(writer.cursor)],
                     Locate(step, index));
      log.done[index] = 1;
      StoreInOrder(writer.cursor, 0);
    }
    return absl::OkStatus();
  }

  absl::Status Prune(const TensorEntry& tensor, uint64_t stride,
                     Stream) const override {
    // A block of this many bytes holds whole groups, so threads share none.
    const uint64_t block = 4 * stride;
    const uint64_t bytes = (tensor.size + 7) / 8;
    WithFormat(tensor.type, [&]<typename Format>(Format) {
#pragma omp parallel for num_threads(ThreadsFor(tensor.size / kTileElements))
      for (uint64_t start = 0; start < bytes; start += block) {
        for (uint64_t i = start; i < std::min(bytes, start + block); ++i) {
          PruneByte<Format>(tensor, stride, i);
        }
      }
    });
    return absl::OkStatus();
  }

  absl::Status Copy(const CopyRange* ranges, uint32_t count,
                    Stream) const override {
#pragma omp parallel for num_threads(ThreadsFor(count))
    for (uint32_t i = 0; i < count; ++i) {
      const CopyRange& range = ranges[i];
      if (range.source == nullptr) {
        std::memset(range.destination, 0, range.bytes);
      } else {
        std::memcpy(range.destination, range.source, range.bytes);
      }
    }
    return absl::OkStatus();
  }

  absl::Status StoreWord(uint64_t* word, uint64_t value,
                         Stream) const override {
    StoreInOrder(*word, value);
    return absl::OkStatus();
  }
};

}  // namespace

std::unique_ptr<Kernels> MakeCpuKernels() {
  return std::make_unique<CpuKernels>();
}

}  // namespace gpumemd::kernels
