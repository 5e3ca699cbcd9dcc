#ifndef GPUMEMD_DAEMON_NODE_EVICTION_H_
#define GPUMEMD_DAEMON_NODE_EVICTION_H_

#include <string>

#include "absl/status/status.h"
#include "daemon/ledger/cache.h"
#include "daemon/node/node.h"
#include "daemon/node/sleeper.h"

// Deletes pools that are a cache. Both calls need the node's lock.
namespace gpumemd {

// Deletes one, if that may cure `failure`. Returns whether it did.
bool EvictCache(Node& node, const Sleeper& sleeper, const absl::Status& failure,
                Need need);

// Deletes the pool if it is a cache that a GPU's fault may have damaged, so
// that the next process to ask for it loads it again.
absl::Status DropSuspectCache(Node& node, const std::string& tenant,
                              const std::string& pool_id);

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_NODE_EVICTION_H_
