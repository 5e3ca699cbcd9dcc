// Release 0.1.0 updated a job in place, a tile at a time. It first stored each
// parameter's decision. Each thread then wrote a tile's new values to the redo
// log, pointed its cursor at them, marked the tile done, and wrote them in
// place. So a tile that a cursor names is taken from the log, and any other
// that is not marked still has its old values.

#include "client/worker/resume/v1/repair.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "client/worker/optimizer/describe.h"
#include "kernels/cpu/columns.h"
#include "kernels/mask.h"
#include "platform/status_macros.h"

namespace gpumemd::v1_job {
namespace {

namespace cpu = kernels::cpu;

constexpr uint64_t kTileElements = 2048;
constexpr uint64_t kLogWriters = 512;

// One for each parameter, in run/decisions/K.
struct Decision {
  int64_t step_count;
  float gradient_factor;
  float l2_decay;
  float weight_factor;
  float update_decay;
  float step_size;
  float beta1;
  float gradient_share;
  float beta2;
  float one_minus_beta2;
  float inverse_root_bias2;
  float epsilon;
  float moment_share;
  float direct_share;
  float gradient_norm;
  uint8_t active;
  uint8_t masked;
};

struct Tile {
  std::array<float, kTileElements> weight;
  std::array<float, kTileElements> first_moment;
  std::array<float, kTileElements> second_moment;
};

// One for each thread or block, in run/log.
struct LogWriter {
  // 0 when idle. Otherwise, from the lowest bit: the slot (1 bit), the tile's
  // number within its optimizer (32 bits), and that optimizer's number plus 1.
  uint64_t cursor;
  alignas(128) std::array<Tile, 2> slots;
};

static_assert(sizeof(Decision) == 72 && sizeof(LogWriter) == 49280);

// The arithmetic of 0.1.0, whose GPU kernels rounded a * b + c once and whose
// CPU kernels rounded it twice. The other ranks may have finished this commit
// themselves, and their replicas of a weight must get the same bits.
template <bool kOnGpu>
void ApplyRule(Rule rule, const Decision& d, float gradient, float& w, float& m,
               float& v) {
  const auto mad = [](float a, float b, float c) {
    return kOnGpu ? std::fma(a, b, c) : a * b + c;
  };
  const float g = mad(d.l2_decay, w, gradient * d.gradient_factor);
  float update = 0;
  switch (rule) {
    case Rule::kAdam:
      m = mad(d.gradient_share, g - m, m);
      v = mad(d.one_minus_beta2 * g, g, d.beta2 * v);
      update = m / mad(std::sqrt(v), d.inverse_root_bias2, d.epsilon);
      break;
    case Rule::kSgd:
    case Rule::kNovoGrad:
      m = mad(d.gradient_share, g, d.beta1 * m);
      update = mad(d.moment_share, m, d.direct_share * g);
      break;
    case Rule::kAdagrad:
      v = mad(g, g, v);
      update = g / (std::sqrt(v) + d.epsilon);
      break;
    case Rule::kLamb:
      m = mad(d.gradient_share, g, d.beta1 * m);
      v = mad(d.one_minus_beta2 * g, g, d.beta2 * v);
      update = mad(d.update_decay, w,
                   m * d.moment_share /
                       mad(std::sqrt(v), d.inverse_root_bias2, d.epsilon));
      break;
    case Rule::kMuon:  // Format 1 has none.
      break;
  }
  w = mad(-d.step_size, update, rule == Rule::kLamb ? w : w * d.weight_factor);
}

void StoreTile(const kernels::TensorEntry& tensor, cpu::Extent extent,
               const float* weight, const float* first, const float* second) {
  cpu::StoreWeights(tensor, extent, weight);
  cpu::Store(tensor.first_moment, extent, first);
  cpu::Store(tensor.second_moment, extent, second);
}

template <bool kOnGpu>
void UpdateTile(Rule rule, const Decision& decision,
                const kernels::TensorEntry& tensor,
                const kernels::Column& gradients, cpu::Extent extent) {
  Tile room;
  std::array<float, kTileElements> gradient_room;
  float* w = cpu::LoadWeights(tensor, extent, room.weight.data());
  float* m = cpu::Load(tensor.first_moment, extent, room.first_moment.data());
  float* v = cpu::Load(tensor.second_moment, extent, room.second_moment.data());
  const float* g = cpu::Load(gradients, extent, gradient_room.data());
  for (uint32_t i = 0; i < extent.size; ++i) {
    ApplyRule<kOnGpu>(rule, decision, g[i], w[i], m[i], v[i]);
  }
  for (float* values : {w, m, v}) {
    if (decision.masked == 0) break;
    cpu::ZeroDropped(tensor.mask + extent.start / 8, extent.size, values);
  }
  StoreTile(tensor, extent, w, m, v);
}

uint64_t CountOf(uint64_t elements, uint64_t unit) {
  return (elements + unit - 1) / unit;
}

absl::Status FinishUpdate(PoolReader& reader,
                          const Manifest::Optimizer& optimizer, size_t number,
                          std::span<const kernels::TensorEntry> tensors) {
  uint64_t tiles = 0;
  for (const auto& tensor : tensors)
    tiles += CountOf(tensor.size, kTileElements);
  ASSIGN_OR_RETURN(
      const auto done,
      reader.ReadArray<uint8_t>(absl::StrCat("run/done/", number), tiles));
  ASSIGN_OR_RETURN(const auto decisions,
                   reader.ReadArray<Decision>(
                       absl::StrCat("run/decisions/", number), tensors.size()));
  ASSIGN_OR_RETURN(const auto log,
                   reader.ReadArray<LogWriter>("run/log", kLogWriters));
  std::map<uint32_t, const Tile*> logged;
  for (const LogWriter& writer : log) {
    if (writer.cursor >> 33 != number + 1) continue;
    logged[static_cast<uint32_t>(writer.cursor >> 1)] =
        &writer.slots[writer.cursor & 1];
  }

  const auto update = reader.on_gpu() ? UpdateTile<true> : UpdateTile<false>;
  uint64_t next_tile = 0;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const kernels::TensorEntry& tensor = tensors[i];
    const Decision& decision = decisions[i];
    uint64_t tile = next_tile;
    next_tile += CountOf(tensor.size, kTileElements);
    if (decision.active == 0) continue;
    *tensor.step_count = decision.step_count;
    *tensor.gradient_norm = decision.gradient_norm;
    ASSIGN_OR_RETURN(
        auto gradient,
        reader.ReadArray<char>("gradients/" + optimizer.parameters[i].name,
                               tensor.size * SizeOf(tensor.gradient_type)));
    for (uint64_t at = 0; at < tensor.size; at += kTileElements, ++tile) {
      const cpu::Extent extent = {
          at, static_cast<uint32_t>(std::min(kTileElements, tensor.size - at))};
      if (const auto found = logged.find(tile); found != logged.end()) {
        const Tile& values = *found->second;
        StoreTile(tensor, extent, values.weight.data(),
                  values.first_moment.data(), values.second_moment.data());
      } else if (done[tile] == 0) {
        update(optimizer.rule, decision, tensor,
               {gradient.data(), nullptr, tensor.gradient_type}, extent);
      }
    }
  }
  return absl::OkStatus();
}

// The new masks lie end to end in run/next_masks/K.
absl::Status ApplyNewMasks(PoolReader& reader, size_t number,
                           std::span<const Record::Mask> masks,
                           std::span<const kernels::TensorEntry> tensors) {
  uint64_t bytes = 0;
  for (const auto& tensor : tensors) bytes += CountOf(tensor.size, 8);
  ASSIGN_OR_RETURN(const auto all,
                   reader.ReadArray<uint8_t>(
                       absl::StrCat("run/next_masks/", number), bytes));
  const uint8_t* next = all.data();
  for (size_t i = 0; i < tensors.size(); ++i) {
    bytes = CountOf(tensors[i].size, 8);
    for (uint64_t byte = 0; masks[i] == Record::Mask::kNew && byte < bytes;
         ++byte) {
      kernels::SetMaskByte(tensors[i], next, byte);
    }
    next += bytes;
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Repair(PoolReader& reader, const Manifest& manifest,
                    const Record& record, size_t number,
                    std::span<const Parameter> parameters) {
  const Manifest::Optimizer& optimizer = manifest.optimizers[number];
  std::vector<kernels::TensorEntry> tensors;
  for (const Parameter& parameter : parameters) {
    const absl::StatusOr<kernels::TensorEntry> tensor =
        Describe(optimizer.rule, parameter);
    if (!tensor.ok()) return Damaged("its description");
    tensors.push_back(*tensor);
  }
  if (record.optimizers[number].stepped) {
    RETURN_IF_ERROR(FinishUpdate(reader, optimizer, number, tensors));
  }
  return ApplyNewMasks(reader, number, record.optimizers[number].masks,
                       tensors);
}

}  // namespace gpumemd::v1_job
