#include "client/worker/optimizer/step_tables.h"

#include <utility>
#include <vector>

#include "platform/status_macros.h"

namespace gpumemd {
namespace {

// 2^42 elements. The ticket counter needs the room above it.
constexpr uint64_t kMaxTiles = uint64_t{1} << 31;

absl::StatusOr<std::vector<uint32_t>> AssignTiles(
    std::span<kernels::TensorEntry> entries) {
  uint64_t tiles = 0;
  for (kernels::TensorEntry& entry : entries) {
    entry.first_tile = static_cast<uint32_t>(tiles);
    tiles += TilesOf(entry.size);
    if (tiles > kMaxTiles) {
      return absl::InvalidArgumentError(
          "one list of tensors takes at most 2^42 elements; check the sizes");
    }
  }
  std::vector<uint32_t> owners;
  owners.reserve(tiles);
  for (uint32_t i = 0; i < entries.size(); ++i) {
    owners.insert(owners.end(), TilesOf(entries[i].size), i);
  }
  return owners;
}

}  // namespace

std::optional<kernels::FloatType> FloatTypeOf(DType dtype) {
  if (dtype == DType::kFloat32) return kernels::FloatType::kFloat32;
  if (dtype == DType::kFloat16) return kernels::FloatType::kFloat16;
  if (dtype == DType::kBFloat16) return kernels::FloatType::kBFloat16;
  return std::nullopt;
}

uint64_t TilesOf(uint64_t elements) {
  return elements / kernels::kTileElements +
         (elements % kernels::kTileElements != 0 ? 1 : 0);
}

kernels::Range RangeOf(std::span<const kernels::TensorEntry> entries,
                       uint32_t first, uint32_t end) {
  if (first == end) return {};
  const kernels::TensorEntry& last = entries[end - 1];
  return {first, end, entries[first].first_tile,
          static_cast<uint32_t>(last.first_tile + TilesOf(last.size))};
}

absl::StatusOr<StepTables> StepTables::Create(
    Backend& backend, std::span<kernels::TensorEntry> entries,
    uint64_t upload_bytes, bool by_tensor, Stream stream) {
  ASSIGN_OR_RETURN(const bool capturing, backend.Capturing(stream));
  if (capturing) {
    return absl::FailedPreconditionError(
        "these tensors have no plan yet, and none can be made inside a CUDA "
        "graph; run the same work once before you capture it");
  }
  ASSIGN_OR_RETURN(const std::vector<uint32_t> owners, AssignTiles(entries));

  uint64_t bytes = 0;
  const auto place = [&bytes](uint64_t size) {
    return std::exchange(bytes, bytes + (size + 255) / 256 * 256);
  };
  const uint64_t count = entries.size();
  const uint64_t ticket = place(sizeof(uint32_t));
  const uint64_t total = place(sizeof(double));
  const uint64_t parts = place(kernels::kMaxNormParts * sizeof(double));
  const uint64_t decisions = place(count * sizeof(kernels::TensorDecision));
  const uint64_t tensor_sums = place(2 * count * sizeof(double));
  const uint64_t tile_sums =
      place(by_tensor ? owners.size() * sizeof(kernels::TileSums) : 0);
  const uint64_t tensors = place(entries.size_bytes());
  const uint64_t tile_owners = place(owners.size() * sizeof(uint32_t));
  const uint64_t upload = place(upload_bytes);

  StepTables tables;
  ASSIGN_OR_RETURN(tables.memory, backend.Allocate(bytes));
  char* base = tables.memory.get();
  tables.upload = base + upload;
  tables.step = {
      .tensors = reinterpret_cast<kernels::TensorEntry*>(base + tensors),
      .tile_owners = reinterpret_cast<uint32_t*>(base + tile_owners),
      .tensor_count = static_cast<uint32_t>(count),
      .tile_count = static_cast<uint32_t>(owners.size()),
      .gradient_factor = 1,
      .norm_parts = reinterpret_cast<double*>(base + parts),
      .total = reinterpret_cast<double*>(base + total),
      .tile_sums = reinterpret_cast<kernels::TileSums*>(base + tile_sums),
      .tensor_sums = reinterpret_cast<double*>(base + tensor_sums),
      .ticket = reinterpret_cast<uint32_t*>(base + ticket),
      .decisions = reinterpret_cast<kernels::TensorDecision*>(base + decisions),
  };
  RETURN_IF_ERROR(backend.Zero(base, bytes, stream));
  RETURN_IF_ERROR(backend.Write(
      base + tensors, AsBytes<kernels::TensorEntry>(entries), stream));
  RETURN_IF_ERROR(
      backend.Write(base + tile_owners, AsBytes<uint32_t>(owners), stream));
  return tables;
}

}  // namespace gpumemd
