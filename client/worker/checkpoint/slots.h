#ifndef GPUMEMD_CLIENT_WORKER_CHECKPOINT_SLOTS_H_
#define GPUMEMD_CLIENT_WORKER_CHECKPOINT_SLOTS_H_

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/worker/checkpoint/journal.h"
#include "client/worker/checkpoint/pinner.h"
#include "client/worker/checkpoint/transfer.h"

namespace gpumemd::checkpoint {

// How many host copies of it are reserved.
inline size_t ReplicasOf(const state::Block& block) {
  if (block.shared) return 0;
  return block.frozen ? 1 : 2;
}

// A rank's two slots, and the memory behind them: each block has one replica in
// the copies pool, and a second unless it is frozen and stays so. A shared
// block has none. Thread-safe, but Prepare, CheckInherited and Fill are for one
// thread.
class Slots {
 public:
  struct Order {
    const Cell* cell;
    std::span<char* const> homes;  // Where each of its blocks lies.
    // The slot that must stay. The other is given up.
    state::CommitId keep;
    // Called once the blocks that have spoilt a copy before have been read, and
    // once all have.
    std::function<void()> after_volatile;
    std::function<void()> after_all;
  };

  // Unless `durable`, each Fill makes a temporary buffer that only its result
  // holds.
  static absl::StatusOr<std::unique_ptr<Slots>> Create(
      Journal& journal, Device device, bool durable,
      std::vector<std::shared_ptr<Slot>> inherited);

  Pinner& pinner() { return *pinner_; }
  // From the oldest on.
  std::vector<std::shared_ptr<const Slot>> List();
  // Whether a block has changed while it was being copied.
  bool HasVolatile();

  // Finds the replicas that `table` needs, and lets go of any others.
  absl::Status Reserve(const state::Table& table);
  // Does ahead of need what is slow about a first copy: pinning the replicas.
  absl::Status Prepare(const std::function<bool()>& stop);
  // Drops each inherited slot that is damaged. It is quick after the first
  // time.
  absl::Status CheckInherited(const std::function<bool()>& stop);

  // Copies the blocks that the kept slot lacks, and checks each against the
  // commit's digest.
  //
  //   ABORTED  A block had changed. It is volatile from now on.
  absl::StatusOr<std::shared_ptr<const Slot>> Fill(const Order& order,
                                                   TransferCost& cost);

 private:
  struct Replicas {
    uint64_t bytes = 0;
    std::array<Chunk, 2> chunks;
  };

  Slots(Journal& journal, Device device, bool durable)
      : journal_(journal), device_(device), durable_(durable) {}

  // Gives each of these blocks that many replicas. Needs the lock.
  absl::Status Allocate(
      const state::Table& table,
      std::span<const std::pair<size_t, size_t>> blocks_and_counts);
  // Both give `slot` its memory, and return the blocks that must be copied.
  absl::StatusOr<std::vector<size_t>> PlaceInPool(Slot& slot,
                                                  state::CommitId keep);
  static absl::StatusOr<std::vector<size_t>> PlaceInBuffer(Slot& slot);

  Journal& journal_;
  const Device device_;
  const bool durable_;
  std::unique_ptr<Pinner> pinner_;
  std::unique_ptr<Downloader> downloader_;

  std::mutex mutex_;
  std::vector<std::shared_ptr<const Slot>> slots_;
  std::vector<std::shared_ptr<const Slot>> unchecked_;
  std::unordered_map<std::string, Replicas> replicas_;  // By block.
  std::set<std::string, std::less<>> volatile_;         // By first tensor.
};

}  // namespace gpumemd::checkpoint

#endif  // GPUMEMD_CLIENT_WORKER_CHECKPOINT_SLOTS_H_
