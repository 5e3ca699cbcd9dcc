// Loads a model's safetensors files once for the whole node.

#ifndef GPUMEMD_LOAD_H_
#define GPUMEMD_LOAD_H_

#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "gpumemd/client.h"
#include "gpumemd/device.h"
#include "gpumemd/pool.h"
#include "gpumemd/snapshot_info.h"

namespace gpumemd {

// Makes the durable, published pool `name` of the tensors at `path`, and
// returns a reader's lease on it. `path` is a safetensors file, an index of
// shards, or a folder with either. If the pool has been loaded from these very
// files, or is being, this only waits for that and maps it. An empty pool of
// that name is filled, and keeps its settings. By default the device is that
// pool's; else the first GPU, or the host if there is none. A failure or a
// death leaves no new pool. One thread of a process loads at a time.
//
//   ALREADY_EXISTS  The pool has other tensors, or its files have changed.
//   DATA_LOSS       A file is truncated, or disagrees with itself or the index.
//   ABORTED         A file changed while it was being read.
absl::StatusOr<Pool> LoadPool(Client& client, std::string_view name,
                              const std::string& path,
                              std::optional<Device> device = std::nullopt,
                              const snapshot::Progress& progress = nullptr);

}  // namespace gpumemd

#endif  // GPUMEMD_LOAD_H_
