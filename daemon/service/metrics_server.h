#ifndef GPUMEMD_DAEMON_SERVICE_METRICS_SERVER_H_
#define GPUMEMD_DAEMON_SERVICE_METRICS_SERVER_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "daemon/node/node.h"

namespace gpumemd {

// Serves /metrics for Prometheus, read from the ledger at each scrape, until
// the result is dropped. Drop it without the node's lock.
absl::StatusOr<std::shared_ptr<void>> ServeMetrics(Node& node,
                                                   const std::string& address);

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_SERVICE_METRICS_SERVER_H_
