#include "proto/rpc_channel.h"

#include <grpc/grpc.h>
#include <grpcpp/client_context.h>
#include <grpcpp/create_channel_posix.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/impl/codegen/proto_utils.h>

#include <mutex>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "google/rpc/error_model.pb.h"
#include "platform/errors.h"
#include "proto/limits.h"

namespace gpumemd {
namespace {

std::shared_ptr<grpc::Channel> ChannelOver(UniqueFd socket) {
  // Never undone: shutting gRPC down can hang or crash a process that exits.
  static std::once_flag started;
  std::call_once(started, grpc_init);
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
  arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  arguments.SetInt(GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, 4 << 20);
  return grpc::CreateCustomInsecureChannelFromFd("gpumemd", socket.Release(),
                                                 arguments);
}

// Runs a call's operations one at a time.
class Operations {
 public:
  ~Operations() {
    queue_.Shutdown();
    Await();
  }

  grpc::CompletionQueue* queue() { return &queue_; }
  bool Await() {
    void* tag = nullptr;
    bool ok = false;
    return queue_.Next(&tag, &ok) && ok;
  }

  bool EndsWithin(absl::Duration time) {
    void* tag = nullptr;
    bool ok = false;
    return queue_.AsyncNext(&tag, &ok,
                            absl::ToChronoTime(absl::Now() + time)) !=
           grpc::CompletionQueue::TIMEOUT;
  }

 private:
  grpc::CompletionQueue queue_;
};

absl::Status FromGrpc(const grpc::Status& status) {
  absl::Status converted(static_cast<absl::StatusCode>(status.error_code()),
                         status.error_message());
  google::rpc::Status rich;
  google::rpc::ErrorInfo info;
  if (status.ok() || !rich.ParseFromString(status.error_details()) ||
      rich.details().empty() || !rich.details(0).UnpackTo(&info)) {
    return converted;
  }
  return WithDetail(
      std::move(converted),
      {info.reason(), {info.metadata().begin(), info.metadata().end()}});
}

}  // namespace

struct RpcChannel::Stub {
  explicit Stub(const std::shared_ptr<grpc::Channel>& channel)
      : calls(channel) {}

  grpc::TemplatedGenericStub<Message, Message> calls;
};

RpcChannel::RpcChannel(UniqueFd socket, std::string service, std::string token)
    : stub_(std::make_unique<Stub>(ChannelOver(std::move(socket)))),
      service_(std::move(service)),
      token_(std::move(token)) {}

RpcChannel::~RpcChannel() = default;

std::string RpcChannel::MethodFor(const Message& request) const {
  return absl::StrCat(
      "/", service_, "/",
      absl::StripSuffix(request.GetDescriptor()->name(), "Request"));
}

absl::Status RpcChannel::Call(const Message& request, Message& response,
                              absl::Duration timeout,
                              const std::function<void()>& on_wait) const {
  const std::string method = MethodFor(request);
  Operations operations;
  grpc::ClientContext context;
  if (timeout != absl::InfiniteDuration()) {
    context.set_deadline(absl::ToChronoTime(absl::Now() + timeout));
  }
  if (!token_.empty()) context.AddMetadata(kTokenMetadata, token_);
  const auto call = stub_->calls.PrepareUnaryCall(&context, method, request,
                                                  operations.queue());
  grpc::Status status;
  call->StartCall();
  call->Finish(&response, &status, &status);
  while (!operations.EndsWithin(absl::Seconds(1))) {
    if (on_wait) on_wait();
  }
  return FromGrpc(status);
}

absl::Status RpcChannel::Stream(const Message& request, Message& response,
                                absl::FunctionRef<bool()> on_response) const {
  const std::string method = MethodFor(request);
  Operations operations;
  grpc::ClientContext context;
  const auto call =
      stub_->calls.PrepareCall(&context, method, operations.queue());
  grpc::Status status;
  call->StartCall(&status);
  if (operations.Await()) {
    call->WriteLast(request, grpc::WriteOptions(), &status);
    operations.Await();
  }
  bool wanted = true;
  while (wanted) {
    call->Read(&response, &status);
    if (!operations.Await()) break;
    wanted = on_response();
  }
  if (!wanted) context.TryCancel();
  call->Finish(&status, &status);
  operations.Await();
  return wanted ? FromGrpc(status) : absl::OkStatus();
}

}  // namespace gpumemd
