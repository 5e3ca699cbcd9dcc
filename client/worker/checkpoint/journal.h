// What a rank keeps in its copies pool: its last commits, and two slots.
// docs/formats.md describes the format.

#ifndef GPUMEMD_CLIENT_WORKER_CHECKPOINT_JOURNAL_H_
#define GPUMEMD_CLIENT_WORKER_CHECKPOINT_JOURNAL_H_

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/worker/checkpoint/heap.h"
#include "client/worker/state/commit.h"
#include "client/worker/state/lineage.h"
#include "gpumemd/pool.h"
#include "proto/job_status.h"

namespace gpumemd::checkpoint {

// Raise it with any change to a job's pools.
inline constexpr uint64_t kJobFormat = 2;

// Each word is changed by one store.
struct Header {
  // The job's commit of that step, on its present branch.
  state::Lineage LineageAt(std::string name, uint64_t step) const;
  // A kill leaves either this history or the last.
  void SetHistory(const state::History& history);

  uint64_t format;
  uint64_t job;  // Random, and the same in all pools and files of one job.
  uint64_t ranks;
  uint64_t begun;       // All ranks have had a usable commit.
  uint64_t discarding;  // All ranks have agreed to delete the job.
  // One more than the step at which the last process began; 0 once that process
  // has closed the run.
  uint64_t attached_at;
  uint64_t deaths;
  uint64_t diverged_at;    // Plus one; 0 for none.
  uint64_t branch;         // Of the last process.
  uint64_t host_copies;    // Whether the last process fills slots.
  uint64_t history_count;  // Its lowest bit says which of these counts.
  state::History histories[2];
};

inline void Store(uint64_t& word, uint64_t value) {
  std::atomic_ref(word).store(value);
}

// A run of bytes in a chunk, which counts only while its checksum is right.
class Blob {
 public:
  struct Words {
    uint64_t checksum;
    uint64_t length;
    // For a cell, each of these takes the checksum's value: once the sums are
    // whole, and once the commit is confirmed and finite on all ranks.
    uint64_t seal;
    uint64_t usable;
  };

  Blob() = default;
  explicit Blob(Chunk chunk) : chunk_(std::move(chunk)) {}

  void Write(std::initializer_list<std::string_view> pieces);
  // Empty unless it is whole. Another process may be writing it.
  std::string Read();
  void Erase() const;

  // Whether it still has what was last written or read through this object.
  bool Unchanged() const { return Holds(&Words::checksum); }
  bool Holds(uint64_t Words::* word) const;
  void Set(uint64_t Words::* word) const { Store(words().*word, checksum_); }

  uint64_t checksum() const { return checksum_; }
  Words& words() const { return *reinterpret_cast<Words*>(DataOf(chunk_)); }
  const Chunk& chunk() const { return chunk_; }

 private:
  Chunk chunk_;
  uint64_t checksum_ = 0;
};

// Stands where a shared block's home or replica would be named.
inline constexpr char kNoChunk[] = "-";

struct StoredTable {
  std::shared_ptr<const state::Table> table;
  // For each block, the name of its tensor in the live pool or the CPU pool.
  std::vector<std::string> homes;
  Blob blob;
};

// Whether each commit keeps the block's bytes. The host runs ahead of the GPU,
// so the pool's own would be those of a later commit.
inline bool IsInCell(const state::Block& block) {
  return block.on_host && !block.shared && block.bytes <= 4096;
}

// One of the last commits, against which the live copy is checked.
struct Cell {
  state::Commit commit;
  std::shared_ptr<const StoredTable> stored;
  Blob blob;
  kernels::Sums* sums = nullptr;  // In the blob's chunk, for the device.
  std::string cpu_bytes;          // Of the blocks that IsInCell, end to end.
};

// A whole copy of a commit in host memory.
struct Slot {
  // Whether its owner has not begun to overwrite it.
  bool Unchanged() const { return blob.chunk() == nullptr || blob.Unchanged(); }

  state::Commit commit;
  std::vector<char*> data;  // Of each block; null for a shared one.
  // These are set if it lies in the pool. Two slots share the replica of a
  // block that has not changed.
  std::shared_ptr<const StoredTable> stored;
  std::vector<Chunk> replicas;
  Blob blob;
  // Otherwise this owns the memory.
  std::shared_ptr<void> memory;
};

class Journal {
 public:
  // The most commits that may be queued and not confirmed.
  static constexpr size_t kDepth = 8;

  struct Contents {
    // Both from the oldest on. A cell that is not sealed has no sums.
    std::vector<std::shared_ptr<Cell>> cells;
    std::vector<std::shared_ptr<Slot>> slots;
  };

  // The pool may be empty, or read-only.
  static absl::StatusOr<std::unique_ptr<Journal>> Open(Pool pool);

  Pool& pool() { return pool_; }
  Heap& replicas() { return replicas_; }
  // Null until Create.
  Header* header() const { return header_; }
  absl::Status Create();
  void SetStatus(uint64_t safe_step, absl::Time committed);
  void SetHasHostCopy(bool has);

  Contents Read();

  absl::StatusOr<std::shared_ptr<const StoredTable>> WriteTable(
      std::shared_ptr<const state::Table> table,
      std::vector<std::string> homes);
  // All of it but the sums, with cpu_bytes from the blocks at `data`. Calls the
  // daemon only if it has outgrown its room.
  absl::Status WriteCell(Cell& cell, std::span<char* const> data);
  // Once its replicas are whole.
  absl::Status WriteSlot(Slot& slot);

 private:
  using Tables = std::map<uint64_t, std::shared_ptr<const StoredTable>>;

  Journal(const Pool& pool, std::span<const Tensor> tensors);

  std::shared_ptr<const StoredTable> FindTable(uint64_t checksum,
                                               Tables& known);

  Pool pool_;
  Header* header_ = nullptr;
  JobStatus* status_ = nullptr;
  Heap tables_;
  Heap cells_;
  Heap slots_;
  Heap replicas_;
};

}  // namespace gpumemd::checkpoint

#endif  // GPUMEMD_CLIENT_WORKER_CHECKPOINT_JOURNAL_H_
