#ifndef GPUMEMD_DAEMON_SERVICE_TLS_FILES_H_
#define GPUMEMD_DAEMON_SERVICE_TLS_FILES_H_

#include <string>

#include "absl/status/statusor.h"
#include "daemon/config.h"

namespace gpumemd {

// That the three files can be used, or which cannot. gRPC would find out only
// when the daemon that was taken over from has gone.
absl::Status CheckTlsFiles(const AdminTcpConfig& tcp);

// Their contents.
struct TlsFiles {
  std::string certificate;
  std::string private_key;
  std::string client_ca;

  friend bool operator==(const TlsFiles&, const TlsFiles&) = default;
};

absl::StatusOr<TlsFiles> ReadTlsFiles(const AdminTcpConfig& tcp);

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_SERVICE_TLS_FILES_H_
