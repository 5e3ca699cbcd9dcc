// Live pools whose GPU the daemon does not serve, so that it cannot copy them.

#ifndef GPUMEMD_DAEMON_NODE_STRANDED_H_
#define GPUMEMD_DAEMON_NODE_STRANDED_H_

#include <string>

#include "absl/status/status.h"
#include "daemon/node/node.h"

namespace gpumemd {

// Whether it has no holder, and is awake on a GPU that is not served.
bool IsStranded(const Node& node, const PoolEntry& pool);

// Gives the stranded pool's rank an empty one on `device`, if the rank has a
// host copy to go on from or the pool holds nothing. May drop the lock, and
// does nothing if the pool ceases to be stranded meanwhile.
absl::Status ReplaceStranded(Node& node, Node::Lock& lock, Id id,
                             const std::string& device);

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_NODE_STRANDED_H_
