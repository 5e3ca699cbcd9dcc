#ifndef GPUMEMD_DAEMON_NODE_GPU_FINDER_H_
#define GPUMEMD_DAEMON_NODE_GPU_FINDER_H_

#include <thread>

#include "daemon/node/fault_marker.h"
#include "daemon/node/node.h"

namespace gpumemd {

// Looks for GPUs again until the node serves some: regularly while it awaits
// them, and whenever a client asks for one. Stop the node before destroying it.
class GpuFinder {
 public:
  GpuFinder(Node& node, FaultMarker& fault_marker);

 private:
  void Run(const std::stop_token& stop);

  Node& node_;
  FaultMarker& fault_marker_;
  std::jthread thread_;
};

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_NODE_GPU_FINDER_H_
