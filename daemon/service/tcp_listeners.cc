#include "daemon/service/tcp_listeners.h"

#include <chrono>

#include "platform/status_macros.h"

namespace gpumemd {

TcpListeners::TcpListeners(Node& node, AdminApi& admin_api,
                           const Config& config)
    : node_(node),
      admin_api_(admin_api),
      metrics_address_(config.metrics_address),
      admin_tcp_(config.admin_tcp) {}

absl::Status TcpListeners::Open() {
  absl::Status status = OpenMetrics();
  status.Update(OpenAdmin());
  return status;
}

bool TcpListeners::all_open() const {
  return (metrics_address_.empty() || metrics_ != nullptr) &&
         (!admin_tcp_ || admin_ != nullptr);
}

void TcpListeners::ReportReadiness() {
  if (!node_.ready()) return;
  if (metrics_ != nullptr) metrics_->SetReady();
  if (admin_ != nullptr) admin_->SetReady(true);
}

absl::Status TcpListeners::CheckSameAddresses(const Config& config) const {
  const auto address = [](const std::optional<AdminTcpConfig>& tcp) {
    return tcp ? tcp->address : "";
  };
  if (config.metrics_address == metrics_address_ &&
      address(config.admin_tcp) == address(admin_tcp_)) {
    return absl::OkStatus();
  }
  return absl::FailedPreconditionError(
      "TCP addresses change only with a new daemon; start one with --takeover");
}

absl::Status TcpListeners::ReloadTls(const Config& config) {
  admin_tcp_ = config.admin_tcp;
  if (admin_ != nullptr && admin_tcp_) {
    ASSIGN_OR_RETURN(const TlsFiles files, ReadTlsFiles(*admin_tcp_));
    if (files == files_) return absl::OkStatus();
    retiring_.remove_if([](const std::future<void>& end) {
      return end.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
    });
    // It gives up the port first.
    retiring_
        .emplace_back(std::async(
            std::launch::async,
            [server = std::move(admin_)]() mutable { server.reset(); }))
        .wait_for(std::chrono::seconds(1));
  }
  return OpenAdmin();
}

absl::Status TcpListeners::OpenMetrics() {
  if (metrics_address_.empty() || metrics_ != nullptr) return absl::OkStatus();
  ASSIGN_OR_RETURN(metrics_, MetricsServer::Start(node_, metrics_address_));
  ReportReadiness();
  return absl::OkStatus();
}

absl::Status TcpListeners::OpenAdmin() {
  if (!admin_tcp_ || admin_ != nullptr) return absl::OkStatus();
  ASSIGN_OR_RETURN(files_, ReadTlsFiles(*admin_tcp_));
  ASSIGN_OR_RETURN(admin_,
                   GrpcServer::Start(admin_api_, admin_tcp_->address, files_));
  ReportReadiness();
  return absl::OkStatus();
}

}  // namespace gpumemd
