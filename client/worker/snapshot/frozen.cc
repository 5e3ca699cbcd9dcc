#include "client/worker/snapshot/frozen.h"

#include <algorithm>
#include <utility>

#include "platform/status_macros.h"

namespace gpumemd::snapshot {
namespace {

// As a pool aligns its tensors; the GPU copies unaligned memory more slowly.
uint64_t Padded(uint64_t bytes) { return (bytes + 255) / 256 * 256; }

}  // namespace

uint64_t FrozenBytes(std::span<const Piece> pieces) {
  uint64_t bytes = 0;
  for (const Piece& piece : pieces) {
    bytes += Padded(piece.data_bytes()) + Padded(piece.scale_bytes());
  }
  return bytes;
}

absl::StatusOr<Frozen> Frozen::Create(Device device) {
  ASSIGN_OR_RETURN(std::unique_ptr<Copier> copier, Copier::Create(device));
  return Frozen(device, std::move(copier));
}

absl::Status Frozen::Reserve(uint64_t bytes, Staging staging) {
  if (staging == Staging::kHost || bytes > gpu_bytes_) on_gpu_.reset();
  if (staging != Staging::kHost && !on_gpu_) {
    on_gpu_ = copier_->TryAllocateOnGpu(bytes);
    gpu_bytes_ = bytes;
  }
  if (on_gpu_ || (on_host_ && bytes <= host_bytes_)) return absl::OkStatus();
  on_host_.reset();
  ASSIGN_OR_RETURN(on_host_, copier_->AllocateOnHost(bytes));
  host_bytes_ = bytes;
  return absl::OkStatus();
}

absl::Status Frozen::Take(std::vector<Piece> pieces) {
  pieces_ = std::move(pieces);
  char* room = on_gpu_ ? on_gpu_.get() : on_host_.get();
  const auto take = [&](char*& memory, uint64_t bytes) {
    const char* source = std::exchange(memory, room);
    room += Padded(bytes);
    return copier_->Copy(memory, source, bytes);
  };
  for (Piece& piece : pieces_) {
    RETURN_IF_ERROR(take(piece.data, piece.data_bytes()));
    RETURN_IF_ERROR(take(piece.scales, piece.scale_bytes()));
  }
  return absl::OkStatus();
}

}  // namespace gpumemd::snapshot
