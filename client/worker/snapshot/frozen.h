#ifndef GPUMEMD_CLIENT_WORKER_SNAPSHOT_FROZEN_H_
#define GPUMEMD_CLIENT_WORKER_SNAPSHOT_FROZEN_H_

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "client/worker/snapshot/copier.h"
#include "client/worker/snapshot/piece.h"
#include "gpumemd/snapshot.h"

namespace gpumemd::snapshot {

// A copy of one device's pieces, which stays as it is while training goes on.
class Frozen {
 public:
  static absl::StatusOr<Frozen> Create(Device device);

  // Makes room on the GPU if `staging` allows it and it fits, else on the host.
  absl::Status Reserve(uint64_t bytes, Staging staging);
  // Queues the copy on copier(), into the room that was made.
  absl::Status Take(std::vector<Piece> pieces);
  // Waits for the GPU. Host memory is kept, since pinning it takes seconds.
  void FreeGpuMemory() { on_gpu_.reset(); }

  Copier& copier() { return *copier_; }
  std::span<const Piece> pieces() const { return pieces_; }
  uint64_t capacity() const { return on_gpu_ ? gpu_bytes_ : host_bytes_; }
  // Where the pieces lie.
  Device place() const { return on_gpu_ ? device_ : Device::Host(); }

 private:
  Frozen(Device device, std::unique_ptr<Copier> copier)
      : device_(device), copier_(std::move(copier)) {}

  Device device_;
  std::unique_ptr<Copier> copier_;
  Scratch on_gpu_;
  Scratch on_host_;
  uint64_t gpu_bytes_ = 0;
  uint64_t host_bytes_ = 0;
  std::vector<Piece> pieces_;
};

// The room that Take needs.
uint64_t FrozenBytes(std::span<const Piece> pieces);

}  // namespace gpumemd::snapshot

#endif  // GPUMEMD_CLIENT_WORKER_SNAPSHOT_FROZEN_H_
