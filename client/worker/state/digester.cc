#include "client/worker/state/digester.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <utility>

#include "client/worker/state/float_spans.h"
#include "platform/status_macros.h"

namespace gpumemd::state {
namespace {

using kernels::CopyTile;
using kernels::DigestTile;
using kernels::kDigestTileBytes;
using kernels::Sums;

uint32_t TileBytes(uint64_t at, uint64_t bytes) {
  return std::min<uint64_t>(kDigestTileBytes, bytes - at);
}

void AddTiles(const Table& table, size_t index, const char* data,
              std::vector<DigestTile>& tiles) {
  for (const auto& [begin, end, floats] : FloatSpansOf(table, index)) {
    for (uint64_t at = begin; at < end; at += kDigestTileBytes) {
      tiles.push_back({data + at, at, TileBytes(at, end),
                       static_cast<uint32_t>(index), floats});
    }
  }
}

}  // namespace

uint64_t DigestOf(const char* data, uint64_t bytes, uint64_t offset) {
  uint64_t digest = 0;
  for (uint64_t at = 0; at < bytes; at += kDigestTileBytes) {
    digest +=
        kernels::SumTile({data + at, offset + at, TileBytes(at, bytes)}).digest;
  }
  return digest;
}

std::vector<Sums> SumsOnHost(const Table& table, std::span<char* const> data) {
  std::vector<DigestTile> tiles;
  for (size_t i = 0; i < data.size(); ++i) {
    if (data[i] != nullptr) AddTiles(table, i, data[i], tiles);
  }
  std::vector<Sums> sums(data.size());
  kernels::SumTiles(tiles, sums.data());
  return sums;
}

absl::StatusOr<Digester> Digester::Create(Device device) {
  ASSIGN_OR_RETURN(std::unique_ptr<Backend> backend, Backend::Create(device));
  return Digester(device, std::move(backend));
}

absl::Status Digester::MakeRoom(Array& array, uint64_t bytes) {
  if (bytes <= array.capacity) return absl::OkStatus();
  // Freeing the old one waits for the GPU, so it should be rare.
  bytes = std::max(bytes, 2 * array.capacity);
  ASSIGN_OR_RETURN(array.memory, backend_->Allocate(bytes));
  array.capacity = bytes;
  return absl::OkStatus();
}

absl::Status Digester::Plan(const Table& table, std::span<char* const> data,
                            Stream stream) {
  std::vector<DigestTile> gpu_tiles;
  host_tiles_.clear();
  blocks_ = data.size();
  gpu_blocks_ = 0;
  for (size_t i = 0; i < blocks_; ++i) {
    const bool on_gpu = !device_.is_host() && !table.blocks()[i].on_host;
    gpu_blocks_ += on_gpu ? 1 : 0;
    if (data[i] == nullptr) continue;
    AddTiles(table, i, data[i], on_gpu ? gpu_tiles : host_tiles_);
  }
  if (device_.is_host()) return absl::OkStatus();
  gpu_tile_count_ = gpu_tiles.size();
  const std::string_view bytes = AsBytes<DigestTile>(gpu_tiles);
  RETURN_IF_ERROR(MakeRoom(gpu_tiles_, bytes.size()));
  RETURN_IF_ERROR(backend_->Write(gpu_tiles_.memory.get(), bytes, stream));
  RETURN_IF_ERROR(MakeRoom(gpu_sums_, (2 * gpu_blocks_ + 1) * sizeof(Sums)));
  return backend_->Zero(gpu_sums_.memory.get(), gpu_sums_.capacity, stream);
}

absl::Status Digester::Copy(std::span<const CopyTile> ranges,
                            [[maybe_unused]] Stream stream) {
  if (ranges.empty()) return absl::OkStatus();
  if (!std::ranges::equal(ranges, ranges_)) {
    std::vector<CopyTile> tiles;
    for (const auto& [to, from, bytes] : ranges) {
      for (uint64_t at = 0; at < bytes; at += kDigestTileBytes) {
        tiles.push_back({to + at, from + at, TileBytes(at, bytes)});
      }
    }
    ranges_.clear();
    const std::string_view bytes = AsBytes<CopyTile>(tiles);
    RETURN_IF_ERROR(MakeRoom(copy_tiles_, bytes.size()));
    RETURN_IF_ERROR(
        backend_->Upload(copy_tiles_.memory.get(), {bytes}, stream));
    copy_tile_count_ = tiles.size();
    ranges_.assign(ranges.begin(), ranges.end());
  }
#if GPUMEMD_HAS_CUDA
  return kernels::cuda::LaunchCopies(
      device_.ordinal(),
      reinterpret_cast<const CopyTile*>(copy_tiles_.memory.get()),
      copy_tile_count_, stream);
#else
  return BuiltWithoutCuda(device_);
#endif
}

void Digester::SumHostBlocks(Sums* sums) const {
  std::fill(sums + gpu_blocks_, sums + blocks_, Sums{});
  kernels::SumTiles(host_tiles_, sums);
}

absl::Status Digester::SumGpuBlocks([[maybe_unused]] Sums* sums,
                                    [[maybe_unused]] uint64_t* seal,
                                    [[maybe_unused]] uint64_t seal_value,
                                    [[maybe_unused]] Stream stream) {
#if GPUMEMD_HAS_CUDA
  return kernels::cuda::LaunchDigests(
      device_.ordinal(),
      {.tiles = reinterpret_cast<const DigestTile*>(gpu_tiles_.memory.get()),
       .tile_count = static_cast<uint32_t>(gpu_tile_count_),
       .scratch = reinterpret_cast<Sums*>(gpu_sums_.memory.get()),
       .block_count = static_cast<uint32_t>(gpu_blocks_),
       .sums = sums,
       .seal = seal,
       .seal_value = seal_value},
      stream);
#else
  return BuiltWithoutCuda(device_);
#endif
}

absl::Status Digester::Queue(Sums* sums, uint64_t* seal, uint64_t seal_value,
                             Stream stream) {
  SumHostBlocks(sums);
  if (!device_.is_host()) return SumGpuBlocks(sums, seal, seal_value, stream);
  std::atomic_ref(*seal).store(seal_value);
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Sums>> Digester::Take(Stream stream) {
  std::vector<Sums> sums(blocks_);
  if (gpu_blocks_ != 0) {
    Sums* result =
        reinterpret_cast<Sums*>(gpu_sums_.memory.get()) + gpu_blocks_;
    RETURN_IF_ERROR(
        SumGpuBlocks(result, &result[gpu_blocks_].digest, 0, stream));
    RETURN_IF_ERROR(backend_->Read(sums.data(), result,
                                   gpu_blocks_ * sizeof(Sums), stream));
  }
  SumHostBlocks(sums.data());
  return sums;
}

}  // namespace gpumemd::state
