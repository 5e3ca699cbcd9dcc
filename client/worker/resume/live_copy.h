#ifndef GPUMEMD_CLIENT_WORKER_RESUME_LIVE_COPY_H_
#define GPUMEMD_CLIENT_WORKER_RESUME_LIVE_COPY_H_

#include <array>
#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/worker/backend/backend.h"
#include "client/worker/checkpoint/heap.h"
#include "client/worker/checkpoint/journal.h"
#include "client/worker/resume/job_pools.h"
#include "client/worker/state/table.h"

namespace gpumemd::resume {

// For each block of a table, its tensor in a shared pool, or null.
using SharedHomes = std::vector<checkpoint::Chunk>;

// A table, with a home for each block: its memory in the live pool, or in the
// CPU pool. The homes are not handed out again while this lives. A shared
// block's home is its tensor in the other pool, or null until that is mapped.
struct Placement {
  std::vector<std::string> HomeNames() const;
  Tensor TensorAt(size_t index) const;
  Tensor StorageAt(size_t index) const;

  std::shared_ptr<const state::Table> table;
  std::vector<checkpoint::Chunk> homes;
  std::vector<char*> data;  // Of each home.
};

// The memory of a rank's live copy. The pools must outlive it.
class LiveCopy {
 public:
  // `before_unmap` is called before a pool's memory goes away, as in a sleep.
  LiveCopy(JobPools& pools, std::function<void()> before_unmap)
      : pools_(pools), before_unmap_(std::move(before_unmap)) {}

  // Null if one of its homes is gone.
  absl::StatusOr<std::shared_ptr<const Placement>> Find(
      const checkpoint::StoredTable& stored);

  // A block keeps the home that it has in `previous`, which may be null, if its
  // name and size are the same. In a new home, what no tensor covers is zeroed.
  // `shared` may be empty.
  absl::StatusOr<std::shared_ptr<const Placement>> Place(
      std::shared_ptr<const state::Table> table, const Placement* previous,
      const SharedHomes& shared, Backend& backend, Stream stream);

 private:
  absl::StatusOr<checkpoint::Heap*> HeapFor(bool on_host);

  JobPools& pools_;
  std::function<void()> before_unmap_;
  std::array<std::unique_ptr<checkpoint::Heap>, 2> heaps_;
  std::array<std::shared_ptr<void>, 2> observations_;
};

}  // namespace gpumemd::resume

#endif  // GPUMEMD_CLIENT_WORKER_RESUME_LIVE_COPY_H_
