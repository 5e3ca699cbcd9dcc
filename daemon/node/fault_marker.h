#ifndef GPUMEMD_DAEMON_NODE_FAULT_MARKER_H_
#define GPUMEMD_DAEMON_NODE_FAULT_MARKER_H_

#include <string>
#include <vector>

#include "daemon/node/node.h"

namespace gpumemd {

// While it lives, a GPU's errors become events, and one that can damage memory
// marks the pools awake there as suspect. Make and destroy it without the lock.
class FaultMarker {
 public:
  explicit FaultMarker(Node& node);
  FaultMarker(const FaultMarker&) = delete;
  ~FaultMarker();

  // For a GPU that is about to join the node.
  void Watch(Backend& backend);

 private:
  std::vector<Backend*> Backends();
  void OnFault(const std::string& device, const GpuFault& fault);

  Node& node_;
};

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_NODE_FAULT_MARKER_H_
