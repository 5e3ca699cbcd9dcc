#ifndef GPUMEMD_DAEMON_NODE_JANITOR_H_
#define GPUMEMD_DAEMON_NODE_JANITOR_H_

#include <map>
#include <thread>

#include "daemon/node/node.h"
#include "daemon/node/sleeper.h"

namespace gpumemd {

// What the daemon does unasked: it replaces a keeper that has died, and puts
// idle pools to sleep or lets them expire. Stop the node before destroying it.
class Janitor {
 public:
  Janitor(Node& node, Sleeper& sleeper);
  ~Janitor();

 private:
  void WatchKeeper();
  void WatchIdlePools();
  // Needs the node's lock.
  void SetIdleClocks();
  void Tend(Node::Lock& lock, Id id);

  Node& node_;
  Sleeper& sleeper_;
  // When to try again with a pool that would not sleep.
  std::map<Id, absl::Time> retry_times_;
  const UniqueFd stop_;
  std::thread keeper_thread_;
  std::thread idle_thread_;
};

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_NODE_JANITOR_H_
