#ifndef GPUMEMD_DAEMON_NODE_CLIENTS_H_
#define GPUMEMD_DAEMON_NODE_CLIENTS_H_

#include <sys/socket.h>

#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/event_loop.h"
#include "daemon/node/leftovers.h"
#include "daemon/node/node.h"
#include "gpumemd/v1/control.pb.h"

namespace gpumemd {

// The client processes: who they are, what they have shown us, and when they
// end. Everything here needs the node's lock.
class Clients {
 public:
  // A number that a reader has left for its pool's writer.
  struct Request {
    uint64_t value = 0;
    absl::Time end;
  };

  // Deaths are noticed on `loop`, which must stop before this is destroyed.
  Clients(Node& node, EventLoop& loop) : node_(node), loop_(loop) {}

  // Follows the processes that the ledger holds from before a restart.
  absl::Status FollowRecovered();

  // The tenant of a caller on the daemon's own sockets.
  absl::StatusOr<std::string> TenantOf(const ucred& peer) const;

  // Admits a connection to fd.sock. `nudge` is called under the lock, until
  // Disconnect or a later Connect of the same process. `by_user` says that
  // TenantOf gave the tenant.
  absl::StatusOr<const ProcessEntry*> Connect(
      const std::string& tenant, const ucred& peer,
      const v1::ControlRequest::Hello& hello, UniqueFd pidfd,
      std::function<void()> nudge, bool by_user = false);
  void Disconnect(Id process);

  // The process that a token names.
  absl::StatusOr<const ProcessEntry*> Authenticate(
      const std::string& token) const;

  absl::Status AddHeir(Id process, UniqueFd pidfd);
  absl::Status ProveAccess(Id process, const std::string& device, int file);
  absl::Status CheckAccess(Id process, const std::string& device) const;
  absl::StatusOr<Id> Deposit(Id process, UniqueFd memory);
  absl::StatusOr<SlowFd> TakeDeposit(Id process, Id deposit);
  void Nudge(Id process);
  void NudgeWriterOf(const PoolEntry& pool);

  // Replaces the request of a reader's lease, and nudges the pool's writer.
  void PostRequest(Id lease, Request request);
  // Drops the request of a lease that is about to end, and nudges likewise.
  void EndRequest(Id lease);
  // Those in force at `now`.
  std::vector<Request> RequestsOn(const PoolEntry& pool, absl::Time now) const;

  // Ends the process's leases if it and its heirs are gone; returns whether.
  bool Reap(Id process);
  // If the process is on its way out, what is left to wait for; else empty.
  std::string DescribeDying(Id process) const;

 private:
  // What is not worth keeping through a restart.
  struct Presence {
    EventLoop::Watch watch;
    int connections = 0;
    absl::Time disconnect_time = absl::InfinitePast();
    std::function<void()> nudge;
    // Whether its last hello came before the node had its GPUs.
    bool greeted_early = false;
    std::set<std::string> proven_devices;
    std::map<Id, SlowFd> deposits;
  };

  absl::StatusOr<Id> Add(const ledger::Process& record, UniqueFd pidfd);
  absl::Status Follow(Id process, int pidfd);
  void NudgeWriter(Id reader_lease);
  void OnEnded(Id process);
  void Forget(const ProcessEntry& process);
  bool Ended(Id process) const;

  Node& node_;
  EventLoop& loop_;
  std::map<Id, Presence> presence_;
  std::map<Id, Request> requests_;  // By lease.
};

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_NODE_CLIENTS_H_
