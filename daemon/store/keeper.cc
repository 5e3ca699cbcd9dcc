#include "daemon/store/keeper.h"

#include <sys/stat.h>

#include <map>
#include <vector>

#include "daemon/store/keeper.pb.h"
#include "platform/process.h"
#include "platform/socket.h"
#include "platform/status_macros.h"
#include "proto/packets.h"

namespace gpumemd {
namespace {

using keeper::Reply;
using keeper::Request;

class Keeper {
 public:
  explicit Keeper(UniqueFd own_pidfd) : own_pidfd_(std::move(own_pidfd)) {}

  bool empty() const { return held_.empty(); }

  // Returns when the daemon has gone.
  void Serve(int daemon) {
    while (true) {
      absl::StatusOr<Received<Request>> request =
          ReceiveMessage<Request>(daemon, absl::InfiniteDuration());
      if (absl::IsUnavailable(request.status())) return;
      std::vector<int> descriptors;
      const Reply reply = request.ok() ? Answer(*request, descriptors)
                                       : ReplyOf<Reply>(request.status());
      absl::Status sent = SendMessage(daemon, reply, descriptors);
      // Silence would read as our death.
      if (absl::IsResourceExhausted(sent))
        sent = SendMessage(daemon, ReplyOf<Reply>(sent));
      if (!sent.ok()) return;
    }
  }

 private:
  Reply Answer(Received<Request>& request, std::vector<int>& descriptors) {
    Reply reply = ReplyOf<Reply>(absl::OkStatus());
    const auto& keys = request.message.keys();
    switch (request.message.verb()) {
      case Request::VERB_HELLO:
        reply.set_version(kKeeperProtocolVersion);
        reply.set_capacity(capacity_);
        descriptors.push_back(own_pidfd_.get());
        return reply;
      case Request::VERB_PARK:
        if (keys.size() != std::ssize(request.descriptors)) break;
        for (int i = 0; i < keys.size(); ++i) {
          held_[keys[i]] = std::move(request.descriptors[i]);
        }
        return reply;
      case Request::VERB_UNPARK:
        for (const uint64_t key : keys) held_.erase(key);
        return reply;
      case Request::VERB_LIST:
        for (auto entry = held_.upper_bound(request.message.after());
             entry != held_.end() && descriptors.size() < kMaxPacketDescriptors;
             ++entry) {
          reply.add_keys(entry->first);
          descriptors.push_back(entry->second.get());
        }
        return reply;
      default:
        break;
    }
    return ReplyOf<Reply>(
        absl::InvalidArgumentError("the keeper does not know that request"));
  }

  const UniqueFd own_pidfd_;
  // Less a few for its own use.
  const uint64_t capacity_ = RaiseDescriptorLimit() - 16;
  std::map<uint64_t, UniqueFd> held_;
};

ino_t InodeAt(const std::string& path) {
  struct stat file{};
  return stat(path.c_str(), &file) == 0 ? file.st_ino : 0;
}

}  // namespace

absl::Status RunKeeper(UniqueFd listener, const std::string& path,
                       bool transient) {
  ASSIGN_OR_RETURN(UniqueFd own_pidfd, OpenPidfd(getpid()));
  Keeper keeper(std::move(own_pidfd));
  const ino_t socket_inode = InodeAt(path);
  while (true) {
    if (AwaitReadable(listener.get(), absl::Seconds(1))) {
      keeper.Serve(Accept(listener.get()).get());
    }
    if (transient && !AwaitReadable(listener.get(), absl::ZeroDuration()) &&
        (keeper.empty() || socket_inode == 0 ||
         InodeAt(path) != socket_inode)) {
      return absl::OkStatus();
    }
  }
}

}  // namespace gpumemd
