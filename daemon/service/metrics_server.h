#ifndef GPUMEMD_DAEMON_SERVICE_METRICS_SERVER_H_
#define GPUMEMD_DAEMON_SERVICE_METRICS_SERVER_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "daemon/node/node.h"

namespace gpumemd {

// Serves /metrics for Prometheus, read from the ledger at each scrape. Destroy
// it without the node's lock.
class MetricsServer {
 public:
  static absl::StatusOr<std::unique_ptr<MetricsServer>> Start(
      Node& node, const std::string& address);

  virtual ~MetricsServer() = default;
  // From here on /ready answers too. Until then it is not found.
  virtual void SetReady() = 0;
};

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_SERVICE_METRICS_SERVER_H_
