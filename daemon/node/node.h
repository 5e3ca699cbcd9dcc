#ifndef GPUMEMD_DAEMON_NODE_NODE_H_
#define GPUMEMD_DAEMON_NODE_NODE_H_

#include <atomic>
#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/clock.h"
#include "daemon/config.h"
#include "daemon/devices/backend.h"
#include "daemon/ledger/policy.h"
#include "daemon/node/event_log.h"
#include "daemon/node/vault.h"

namespace gpumemd {

// What all parts of the daemon share, under one lock. Slow calls to a Backend
// are made without it. Everything here needs the lock, but for Acquire and the
// accessors of what never changes or is thread-safe itself.
class Node {
 public:
  using Lock = std::unique_lock<std::mutex>;

  struct Parts {
    std::string directory;
    Config config;
    std::unique_ptr<RecordStore> records;
    std::unique_ptr<DescriptorStore> parked;
    std::map<Id, UniqueFd> retrieved;
    // What was wrong with the ledger, if anything.
    std::string ledger_damage;
    std::vector<std::unique_ptr<Backend>> backends;
    MissingGpus missing_gpus;
    // This process's.
    uint64_t descriptor_limit = 0;
  };

  static absl::StatusOr<std::unique_ptr<Node>> Recover(Parts parts);

  // Three quarters of a holder's descriptors go to segments.
  static uint64_t SegmentLimit(uint64_t descriptors) {
    return descriptors / 4 * 3;
  }

  // A client costs a pidfd and three sockets, and clients get a fifth of all.
  static constexpr uint64_t kDescriptorsPerProcess = 20;

  Lock Acquire() { return Lock(mutex_); }
  // Waits for any change; false once `deadline` has passed or the daemon is
  // stopping. Pointers into the ledger do not survive it.
  bool Wait(Lock& lock, absl::Time deadline);
  void Notify() { changed_.notify_all(); }

  // As the vault's, and they wake whoever waits.
  absl::Status Commit(Change change, const HeldMap& fresh = {});
  void CommitFact(Change change);

  // From here on nothing waits or copies, and Commit is UNAVAILABLE.
  void Stop();
  // UNAVAILABLE after Stop. Thread-safe.
  absl::Status CheckRunning() const;

  // Call without the lock.
  void Configure(Config config);

  // While the node serves no GPU, a GpuFinder searches for some. This has it
  // search now, and waits for the outcome.
  void SearchForGpus(Lock& lock);
  // The finder's side. Waits until a search is asked for, or until `deadline`;
  // false if the daemon is stopping.
  bool AwaitTurnToSearch(Lock& lock, absl::Time deadline);
  void FinishSearch(GpuSearch search);
  bool serves_gpus() const { return backends_.size() > 1; }
  // False while it awaits GPUs; once true, it stays so. Thread-safe.
  bool ready() const { return ready_; }

  Vault& vault() { return vault_; }
  Ledger& ledger() { return vault_.ledger(); }
  const Config& config() const { return config_; }
  const Policy& policy() const { return policy_; }

  EventLog& events() { return events_; }
  // By device. GPUs may be added, so the map needs the lock. None is removed.
  const std::map<std::string, std::unique_ptr<Backend>>& backends() const {
    return backends_;
  }
  // To use after letting go of the lock.
  std::vector<Backend*> AllBackends() const;
  Backend& backend(const std::string& device) { return *backends_.at(device); }
  const std::string& directory() const { return directory_; }
  const MissingGpus& missing_gpus() const { return missing_gpus_; }
  const std::vector<std::string>& lost_pools() const { return lost_pools_; }
  absl::Time start_time() const { return start_time_; }

 private:
  explicit Node(Parts& parts);
  void Add(std::unique_ptr<Backend> backend);
  void NoteMissing(MissingGpus missing);

  const std::string directory_;
  const absl::Time start_time_ = absl::Now();
  std::vector<std::string> lost_pools_;
  std::map<std::string, std::unique_ptr<Backend>> backends_;
  EventLog events_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> ready_ = false;
  MissingGpus missing_gpus_;
  bool search_wanted_ = false;
  uint64_t searches_begun_ = 0;
  uint64_t searches_finished_ = 0;
  Config config_;
  Policy policy_;
  Vault vault_;
};

// Runs `work` without the lock.
template <typename Work>
auto Unlocked(Node::Lock& lock, Work work) {
  lock.unlock();
  auto result = work();
  lock.lock();
  return result;
}

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_NODE_NODE_H_
