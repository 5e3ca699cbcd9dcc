#include "daemon/devices/agent_process.h"

#include <poll.h>

#include "absl/strings/str_format.h"
#include "daemon/helper_process.h"

namespace gpumemd {

absl::StatusOr<std::shared_ptr<AgentProcess>> AgentProcess::Start(
    const std::string& uuid) {
  ASSIGN_OR_RETURN(auto sockets, PacketSocketPair());
  SpawnOptions options = HelperOptions("agent", sockets.second.get());
  if (!uuid.empty()) {
    options.environment = {{"CUDA_VISIBLE_DEVICES", uuid},
                           {"NCCL_CUMEM_ENABLE", "1"}};
  }
  ASSIGN_OR_RETURN(Child child, Child::Spawn(options));
  return std::make_shared<AgentProcess>(std::move(sockets.first),
                                        std::move(child));
}

absl::StatusOr<Received<agent::Reply>> AgentProcess::Ask(
    agent::Request::Verb verb, uint64_t bytes,
    std::span<const int> descriptors) {
  agent::Request request;
  request.set_verb(verb);
  request.set_bytes(bytes);
  // Pinning host memory can be as slow as 100 MB a second.
  const absl::Duration patience =
      absl::Minutes(1) + absl::Seconds(bytes / 100'000'000);
  const absl::Status sent = SendMessage(socket_.get(), request, descriptors);
  absl::StatusOr<Received<agent::Reply>> reply =
      sent.ok() ? ReceiveMessage<agent::Reply>(socket_.get(), patience) : sent;
  if (!reply.ok()) {
    broken_ = true;
    return absl::InternalError(absl::StrFormat(
        "the daemon's GPU agent failed (%s); try again, and run `gpumemctl "
        "doctor`",
        reply.status().message()));
  }
  if (reply->message.needs_replacing()) broken_ = true;
  RETURN_IF_ERROR(StatusOf(reply->message));
  return reply;
}

void AgentProcess::Release(const std::string& fabric_handle) {
  agent::Request request;
  request.set_verb(agent::Request::VERB_RELEASE);
  request.set_fabric_handle(fabric_handle);
  pollfd room{.fd = socket_.get(), .events = POLLOUT};
  poll(&room, 1, /*timeout=*/1000);
  // If it cannot hear us, only its end frees the memory.
  if (!SendMessage(socket_.get(), request).ok()) Kill();
}

}  // namespace gpumemd
