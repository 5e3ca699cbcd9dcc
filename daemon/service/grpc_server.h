#ifndef GPUMEMD_DAEMON_SERVICE_GRPC_SERVER_H_
#define GPUMEMD_DAEMON_SERVICE_GRPC_SERVER_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "daemon/service/tls_files.h"
#include "platform/unique_fd.h"

namespace gpumemd {

class AdminApi;
class MemoryApi;

// One service over gRPC, with reflection and health. We accept its Unix
// connections ourselves, since gRPC cannot tell who is calling. Destroying it
// cancels the calls in progress, and waits for them.
class GrpcServer {
 public:
  static absl::StatusOr<std::unique_ptr<GrpcServer>> Start(MemoryApi& api);
  // It listens on TCP, with mutual TLS, unless `address` is empty.
  static absl::StatusOr<std::unique_ptr<GrpcServer>> Start(
      AdminApi& api, const std::string& address = "", const TlsFiles& tls = {});

  virtual ~GrpcServer() = default;
  virtual void Serve(UniqueFd connection) = 0;
  // What the health service answers. It starts as not ready.
  virtual void SetReady(bool ready) = 0;
};

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_SERVICE_GRPC_SERVER_H_
