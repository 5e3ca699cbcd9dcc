#ifndef GPUMEMD_PROTO_PACKETS_H_
#define GPUMEMD_PROTO_PACKETS_H_

#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "platform/socket.h"
#include "platform/status_macros.h"

// Messages with descriptors over packet sockets. A reply has the fields `code`
// and `message`.
namespace gpumemd {

template <typename Message>
struct Received {
  Message message;
  std::vector<UniqueFd> descriptors;
};

template <typename Message>
absl::Status SendMessage(int socket, const Message& message,
                         std::span<const int> descriptors = {}) {
  return SendPacket(socket, message.SerializeAsString(), descriptors);
}

template <typename Message>
absl::StatusOr<Received<Message>> ReceiveMessage(int socket,
                                                 absl::Duration timeout) {
  ASSIGN_OR_RETURN(Packet packet, ReceivePacket(socket, timeout));
  Received<Message> received{.descriptors = std::move(packet.descriptors)};
  if (!received.message.ParseFromString(packet.bytes)) {
    return absl::InvalidArgumentError("a packet holds no valid message");
  }
  return received;
}

template <typename Reply>
Reply ReplyOf(const absl::Status& status) {
  Reply reply;
  reply.set_code(status.raw_code());
  reply.set_message(std::string(status.message()));
  return reply;
}

template <typename Reply>
absl::Status StatusOf(const Reply& reply) {
  return absl::Status(static_cast<absl::StatusCode>(reply.code()),
                      reply.message());
}

}  // namespace gpumemd

#endif  // GPUMEMD_PROTO_PACKETS_H_
