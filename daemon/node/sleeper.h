#ifndef GPUMEMD_DAEMON_NODE_SLEEPER_H_
#define GPUMEMD_DAEMON_NODE_SLEEPER_H_

#include <list>
#include <set>

#include "absl/status/statusor.h"
#include "daemon/node/clients.h"
#include "daemon/node/node.h"

namespace gpumemd {

// Moves pools between their device and host memory. The old copy goes only in
// the commit that records the new one, whole. Everything here needs the node's
// lock, and drops it to wait or copy.
class Sleeper {
 public:
  Sleeper(Node& node, Clients& clients) : node_(node), clients_(clients) {}

  // Asks the holders to unmap the pool, and moves it when all have. Past
  // `deadline` it fails, names those that have not, and leaves the pool awake.
  absl::StatusOr<v1::Transfer> Sleep(Node::Lock& lock, Id pool, bool discard,
                                     absl::Time deadline);
  // All or nothing.
  absl::StatusOr<v1::Transfer> Wake(Node::Lock& lock, Id pool);

  bool IsRequested(Id pool) const;
  // While it is, no lease on it may begin or wake.
  bool IsMoving(Id pool) const { return moving_.contains(pool); }

 private:
  struct Request {
    Id pool = 0;
    bool discard = false;
    bool met = false;
  };

  absl::StatusOr<v1::Transfer> AwaitConsent(Node::Lock& lock,
                                            const Request& request,
                                            absl::Time deadline);
  absl::StatusOr<v1::Transfer> Move(Node::Lock& lock, Id pool_id,
                                    v1::PoolState state);
  // New memory on `location` with the pool's contents, by segment.
  absl::StatusOr<HeldMap> CopyTo(Node::Lock& lock, const PoolEntry& pool,
                                 const std::string& location,
                                 v1::Transfer& transfer);

  Node& node_;
  Clients& clients_;
  std::list<Request> requests_;
  std::set<Id> moving_;
};

// How long holders get to consent, if the caller asked for `timeout`.
absl::StatusOr<absl::Time> ConsentDeadline(
    const google::protobuf::Duration& timeout);

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_NODE_SLEEPER_H_
