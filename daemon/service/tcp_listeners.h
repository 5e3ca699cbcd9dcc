#ifndef GPUMEMD_DAEMON_SERVICE_TCP_LISTENERS_H_
#define GPUMEMD_DAEMON_SERVICE_TCP_LISTENERS_H_

#include <future>
#include <list>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "daemon/config.h"
#include "daemon/node/node.h"
#include "daemon/service/grpc_server.h"
#include "daemon/service/metrics_server.h"

namespace gpumemd {

// The daemon's TCP ports: metrics, and admin over TLS. Not thread-safe. Call it
// without the node's lock, and stop the node before destroying it.
class TcpListeners {
 public:
  TcpListeners(Node& node, AdminApi& admin_api, const Config& config);

  // Opens those that are not open.
  absl::Status Open();
  bool all_open() const;
  // Has the open ones say so, if the node is ready.
  void ReportReadiness();

  // FAILED_PRECONDITION if `config` has other addresses.
  absl::Status CheckSameAddresses(const Config& config) const;
  // If the TLS files have changed, ends the admin port's connections, and opens
  // it with the new files.
  absl::Status ReloadTls(const Config& config);

 private:
  absl::Status OpenMetrics();
  absl::Status OpenAdmin();

  Node& node_;
  AdminApi& admin_api_;
  const std::string metrics_address_;
  std::optional<AdminTcpConfig> admin_tcp_;
  std::unique_ptr<MetricsServer> metrics_;
  std::unique_ptr<GrpcServer> admin_;
  // What `admin_` was started with.
  TlsFiles files_;
  // Servers whose last calls, such as a long sleep, have yet to return.
  std::list<std::future<void>> retiring_;
};

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_SERVICE_TCP_LISTENERS_H_
