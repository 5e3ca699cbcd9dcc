#include "daemon/store/keeper.h"

#include <poll.h>
#include <sys/stat.h>

#include <map>
#include <vector>

#include "daemon/store/keeper.pb.h"
#include "platform/directory.h"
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
  Keeper(UniqueFd listener, UniqueFd own_pidfd, bool standalone,
         std::map<uint64_t, UniqueFd> held)
      : listener_(std::move(listener)),
        own_pidfd_(std::move(own_pidfd)),
        standalone_(standalone),
        held_(std::move(held)) {}

  bool empty() const { return held_.empty(); }
  bool alone() const {
    return callers_.empty() &&
           !AwaitReadable(listener_.get(), absl::ZeroDuration());
  }

  // Waits up to a second for requests, and answers them.
  void Serve() {
    std::vector<pollfd> awaited = {{.fd = listener_.get(), .events = POLLIN}};
    for (const UniqueFd& caller : callers_) {
      awaited.push_back({.fd = caller.get(), .events = POLLIN});
    }
    poll(awaited.data(), awaited.size(), /*timeout=*/1000);
    // Oldest first: a dead daemon's last request precedes its successor's.
    for (UniqueFd& caller : callers_) AnswerAll(caller);
    std::erase_if(callers_,
                  [](const UniqueFd& caller) { return !caller.valid(); });
    if (awaited[0].revents != 0) {
      if (UniqueFd caller = Accept(listener_.get()); caller.valid()) {
        callers_.push_back(std::move(caller));
      }
    }
  }

 private:
  // Closes `caller` if it has gone.
  void AnswerAll(UniqueFd& caller) {
    while (caller.valid()) {
      absl::StatusOr<Received<Request>> request =
          ReceiveMessage<Request>(caller.get(), absl::ZeroDuration());
      if (absl::IsDeadlineExceeded(request.status())) return;
      if (absl::IsUnavailable(request.status())) return caller.Reset();
      std::vector<int> descriptors;
      const Reply reply = request.ok() ? Answer(caller, *request, descriptors)
                                       : ReplyOf<Reply>(request.status());
      absl::Status sent = SendMessage(caller.get(), reply, descriptors);
      // Silence would read as our death.
      if (absl::IsResourceExhausted(sent))
        sent = SendMessage(caller.get(), ReplyOf<Reply>(sent));
      if (!sent.ok()) caller.Reset();
    }
  }

  // A daemon counts a descriptor as parked once it has sent it. So sending must
  // begin to fail first, and what was sent must still be taken.
  void DisconnectAllBut(const UniqueFd& successor) {
    for (UniqueFd& caller : callers_) {
      if (&caller == &successor || !caller.valid()) continue;
      shutdown(caller.get(), SHUT_RD);
      AnswerAll(caller);
    }
  }

  Reply Answer(const UniqueFd& caller, Received<Request>& request,
               std::vector<int>& descriptors) {
    Reply reply = ReplyOf<Reply>(absl::OkStatus());
    const auto& keys = request.message.keys();
    switch (request.message.verb()) {
      case Request::VERB_HELLO:
        reply.set_version(kKeeperProtocolVersion);
        reply.set_capacity(capacity_);
        reply.set_standalone(standalone_);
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
      case Request::VERB_DISCONNECT_OTHERS:
        DisconnectAllBut(caller);
        return reply;
      default:
        break;
    }
    return ReplyOf<Reply>(
        absl::InvalidArgumentError("the keeper does not know that request"));
  }

  const UniqueFd listener_;
  const UniqueFd own_pidfd_;
  const bool standalone_;
  // Less a few for its own use.
  const uint64_t capacity_ = RaiseDescriptorLimit() - 16;
  std::map<uint64_t, UniqueFd> held_;
  std::vector<UniqueFd> callers_;
};

ino_t InodeAt(const std::string& path) {
  struct stat file{};
  return stat(path.c_str(), &file) == 0 ? file.st_ino : 0;
}

}  // namespace

absl::Status RunKeeper(UniqueFd listener, const std::string& directory,
                       bool standalone, std::map<uint64_t, UniqueFd> held) {
  ASSIGN_OR_RETURN(UniqueFd own_pidfd, OpenPidfd(getpid()));
  Keeper keeper(std::move(listener), std::move(own_pidfd), standalone,
                std::move(held));
  const std::string path = directory + kKeeperSocket;
  const ino_t own_inode = InodeAt(path);
  while (true) {
    keeper.Serve();
    if (!keeper.alone()) continue;
    const ino_t inode = InodeAt(path);
    const bool replaced = inode != 0 && inode != own_inode;
    if (replaced || (!standalone && (inode == 0 || keeper.empty()))) {
      return absl::OkStatus();
    }
  }
}

}  // namespace gpumemd
