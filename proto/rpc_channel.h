#ifndef GPUMEMD_PROTO_RPC_CHANNEL_H_
#define GPUMEMD_PROTO_RPC_CHANNEL_H_

#include <functional>
#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "google/protobuf/message.h"
#include "platform/unique_fd.h"

namespace gpumemd {

// Calls one gRPC service over a connected socket, and spares its users gRPC's
// headers. A FooRequest goes to the method Foo. Thread-safe. Once the socket
// closes, every call is UNAVAILABLE.
class RpcChannel {
 public:
  using Message = google::protobuf::Message;

  // `service` is as "gpumemd.v1.AdminService". `token` may be empty.
  RpcChannel(UniqueFd socket, std::string service, std::string token = "");
  ~RpcChannel();

  // Calls `on_wait`, if there is one, after each second without a response.
  absl::Status Call(const Message& request, Message& response,
                    absl::Duration timeout,
                    const std::function<void()>& on_wait = nullptr) const;

  // Reads each message of a stream into `response`, until the stream ends or
  // `on_response` returns false.
  absl::Status Stream(const Message& request, Message& response,
                      absl::FunctionRef<bool()> on_response) const;

 private:
  struct Stub;
  std::string MethodFor(const Message& request) const;

  const std::unique_ptr<Stub> stub_;
  const std::string service_;
  const std::string token_;
};

}  // namespace gpumemd

#endif  // GPUMEMD_PROTO_RPC_CHANNEL_H_
