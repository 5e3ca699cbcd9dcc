#include "daemon/service/grpc_server.h"

#include <grpc/grpc.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/server_posix.h>

#include <mutex>

#include "daemon/node/admin_api.h"
#include "daemon/node/memory_api.h"
#include "daemon/service/snapshot_call.h"
#include "google/rpc/error_model.pb.h"
#include "gpumemd/v1/admin_service.grpc.pb.h"
#include "gpumemd/v1/memory_service.grpc.pb.h"
#include "grpc/health/v1/health.pb.h"
#include "platform/errors.h"
#include "platform/text.h"
#include "proto/limits.h"

namespace gpumemd {
namespace {

grpc::Status ToGrpc(const absl::Status& status) {
  if (status.ok()) return grpc::Status::OK;
  // All of this travels in headers, which gRPC limits to 8 KiB.
  const auto shorten = [](const std::string& text, size_t bytes) {
    return Printable(text.substr(0, bytes));
  };
  const ErrorDetail detail = DetailOf(status);
  google::rpc::ErrorInfo info;
  info.set_reason(detail.reason);
  info.set_domain("gpumemd");
  for (const auto& [name, value] : detail.variables) {
    (*info.mutable_metadata())[name] = shorten(value, 384);
  }
  google::rpc::Status rich;
  rich.set_code(status.raw_code());
  rich.set_message(shorten(MessageOf(status), 1400));
  if (!rich.add_details()->PackFrom(info)) rich.clear_details();
  return grpc::Status(static_cast<grpc::StatusCode>(status.raw_code()),
                      rich.message(), rich.SerializeAsString());
}

std::string TokenOf(const grpc::ServerContext& context) {
  const auto found = context.client_metadata().find(kTokenMetadata);
  if (found == context.client_metadata().end()) return "";
  return std::string(found->second.data(), found->second.size());
}

class MemoryService final : public v1::MemoryService::Service {
 public:
  explicit MemoryService(MemoryApi& api) : api_(api) {}

#define GPUMEMD_FORWARD(Name)                                         \
  grpc::Status Name(grpc::ServerContext* context,                     \
                    const v1::Name##Request* request,                 \
                    v1::Name##Response* response) override {          \
    return ToGrpc(api_.Call(TokenOf(*context), *request, *response)); \
  }
  GPUMEMD_MEMORY_METHODS(GPUMEMD_FORWARD)
#undef GPUMEMD_FORWARD

 private:
  MemoryApi& api_;
};

class AdminService final : public v1::AdminService::Service {
 public:
  explicit AdminService(AdminApi& api) : api_(api) {}

// NOLINTBEGIN(bugprone-macro-parentheses)
#define GPUMEMD_FORWARD(Name, Response)                                     \
  grpc::Status Name(grpc::ServerContext*, const v1::Name##Request* request, \
                    Response* response) override {                          \
    return ToGrpc(api_.Call(*request, *response));                          \
  }
  // NOLINTEND(bugprone-macro-parentheses)
  GPUMEMD_ADMIN_METHODS(GPUMEMD_FORWARD)
#undef GPUMEMD_FORWARD

  grpc::Status WatchEvents(grpc::ServerContext* context,
                           const v1::WatchEventsRequest* request,
                           grpc::ServerWriter<v1::Event>* writer) override {
    const EventLog& events = api_.events();
    uint64_t sequence = request->history() ? 0 : events.last_sequence();
    const absl::Duration wait =
        absl::Milliseconds(request->stop_at_end() ? 0 : 100);
    writer->SendInitialMetadata();
    do {
      for (const v1::Event& event : events.After(sequence, wait)) {
        if (!writer->Write(event)) return grpc::Status::CANCELLED;
        sequence = event.sequence();
      }
    } while (!request->stop_at_end() && !context->IsCancelled());
    return grpc::Status::OK;
  }

  grpc::Status SnapshotPool(
      grpc::ServerContext* context, const v1::SnapshotPoolRequest* request,
      grpc::ServerWriter<v1::SnapshotPoolResponse>* writer) override {
    return ToGrpc(CallSnapshot(api_, context->peer(), *request,
                               [&](const v1::SnapshotPoolResponse* response) {
                                 return response != nullptr
                                            ? writer->Write(*response)
                                            : !context->IsCancelled();
                               }));
  }

 private:
  AdminApi& api_;
};

class Server final : public GrpcServer {
 public:
  static absl::StatusOr<std::unique_ptr<GrpcServer>> Build(
      grpc::ServerBuilder& builder, std::unique_ptr<grpc::Service> service,
      const std::string& name) {
    builder.RegisterService(service.get());
    builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, 64);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
    builder.AddChannelArgument(GRPC_ARG_ENABLE_CHANNELZ, 0);
    // Or each call starts a thread, and ends one.
    builder.SetSyncServerOption(grpc::ServerBuilder::MAX_POLLERS, 8);
    auto server = std::make_unique<Server>();
    server->service_ = std::move(service);
    server->server_ = builder.BuildAndStart();
    if (server->server_ == nullptr) {
      return absl::FailedPreconditionError(
          "cannot serve " + name +
          "; check that [admin.tcp] has a free address and valid PEM files");
    }
    server->server_->GetHealthCheckService()->SetServingStatus(name, false);
    server->SetReady(false);
    return server;
  }

  ~Server() override {
    if (server_ == nullptr) return;
    // Time for the last replies to leave.
    server_->Shutdown(std::chrono::system_clock::now() +
                      std::chrono::milliseconds(100));
  }

  void Serve(UniqueFd connection) override {
    grpc::AddInsecureChannelFromFd(server_.get(), connection.Release());
  }

  void SetReady(bool ready) override {
    server_->GetHealthCheckService()->SetServingStatus(ready);
  }

 private:
  std::unique_ptr<grpc::Service> service_;
  std::unique_ptr<grpc::Server> server_;
};

// Call before making a ServerBuilder.
void EnableStandardServices() {
  // Never undone: after a reply that was too large to send at once, shutting
  // gRPC down takes 10 s, during which a successor would wait.
  static std::once_flag started;
  std::call_once(started, grpc_init);
  grpc::EnableDefaultHealthCheckService(true);
  // Naming these keeps the linker from dropping them.
  static_cast<void>(grpc::health::v1::HealthCheckRequest::descriptor());
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
}

std::shared_ptr<grpc::ServerCredentials> MutualTls(const TlsFiles& tls) {
  grpc::SslServerCredentialsOptions options(
      GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  options.pem_key_cert_pairs.push_back({tls.private_key, tls.certificate});
  options.pem_root_certs = tls.client_ca;
  return grpc::SslServerCredentials(options);
}

}  // namespace

absl::StatusOr<std::unique_ptr<GrpcServer>> GrpcServer::Start(MemoryApi& api) {
  EnableStandardServices();
  grpc::ServerBuilder builder;
  builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
  return Server::Build(builder, std::make_unique<MemoryService>(api),
                       v1::MemoryService::service_full_name());
}

absl::StatusOr<std::unique_ptr<GrpcServer>> GrpcServer::Start(
    AdminApi& api, const std::string& address, const TlsFiles& tls) {
  EnableStandardServices();
  grpc::ServerBuilder builder;
  builder.SetMaxReceiveMessageSize(1 << 20);
  if (!address.empty()) {
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    builder.AddListeningPort(address, MutualTls(tls));
  }
  return Server::Build(builder, std::make_unique<AdminService>(api),
                       v1::AdminService::service_full_name());
}

}  // namespace gpumemd
