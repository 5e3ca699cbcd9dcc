#include "daemon/node/janitor.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/eventfd.h>

#include <array>
#include <utility>
#include <vector>

#include "daemon/ledger/pools.h"
#include "daemon/ledger/sleep.h"
#include "platform/errors.h"
#include "platform/socket.h"

namespace gpumemd {
namespace {

constexpr absl::Duration kPeriod = absl::Milliseconds(500);

}  // namespace

Janitor::Janitor(Node& node, Sleeper& sleeper)
    : node_(node),
      sleeper_(sleeper),
      stop_(eventfd(0, EFD_CLOEXEC)),
      keeper_thread_(&Janitor::WatchKeeper, this),
      idle_thread_(&Janitor::WatchIdlePools, this) {
  // The GPUs may come before the first round.
  const Node::Lock lock = node_.Acquire();
  SetIdleClocks();
}

Janitor::~Janitor() {
  eventfd_write(stop_.get(), 1);
  keeper_thread_.join();
  idle_thread_.join();
}

void Janitor::WatchKeeper() {
  while (true) {
    Node::Lock lock = node_.Acquire();
    const absl::Status mended = node_.vault().MendStore();
    // The vault closes its own when it replaces the keeper.
    const UniqueFd keeper(
        fcntl(node_.vault().store().pidfd, F_DUPFD_CLOEXEC, 0));
    lock.unlock();
    if (!mended.ok()) {
      node_.events().Add(LogLevel::kError, "KEEPER_FAILED", "",
                         MessageOf(mended));
    }
    std::array<pollfd, 2> awaited = {
        pollfd{.fd = stop_.get(), .events = POLLIN},
        pollfd{.fd = mended.ok() ? keeper.get() : -1, .events = POLLIN}};
    poll(awaited.data(), awaited.size(), /*timeout=*/1000);
    if (awaited[0].revents != 0) return;
  }
}

void Janitor::WatchIdlePools() {
  while (!AwaitReadable(stop_.get(), kPeriod)) {
    Node::Lock lock = node_.Acquire();
    node_.vault().FreeAbandoned();
    const absl::Time now = absl::Now();
    std::erase_if(retry_times_,
                  [&](const auto& entry) { return entry.second <= now; });
    if (node_.CheckRunning().ok()) SetIdleClocks();
    // Tend may drop the lock.
    const std::map<Id, PoolEntry>& pools = node_.ledger().pools();
    for (auto next = pools.begin();
         next != pools.end() && node_.CheckRunning().ok();) {
      const Id id = next->first;
      Tend(lock, id);
      next = pools.upper_bound(id);
    }
  }
}

void Janitor::SetIdleClocks() {
  Change change = PlanIdleClocks(node_.ledger(), node_.policy(), absl::Now());
  if (!change.put().empty()) node_.CommitFact(std::move(change));
}

void Janitor::Tend(Node::Lock& lock, Id id) {
  const PoolEntry& pool = *node_.ledger().FindPool(id);
  const IdleAction action =
      DecideIdle(node_.ledger(), pool, node_.config().idle_sleep, absl::Now());
  if (action == IdleAction::kNone || sleeper_.IsMoving(id)) return;
  const std::string name = pool.name();
  if (action == IdleAction::kExpire) {
    const auto pools = FindWholeJob(node_.ledger(), pool);
    if (node_.Commit(PlanDeletePools(node_.ledger(), pools)).ok()) {
      node_.events().Add(LogLevel::kInfo, "POOL_EXPIRED", name,
                         "its time-to-live has passed");
    }
  } else if (!retry_times_.contains(id)) {
    const absl::Status status =
        sleeper_.Sleep(lock, id, /*discard=*/false, absl::Now()).status();
    if (status.ok()) return;
    retry_times_[id] = absl::Now() + absl::Minutes(1);
    node_.events().Add(LogLevel::kWarning, "IDLE_SLEEP_FAILED", name,
                       MessageOf(status));
  }
}

}  // namespace gpumemd
