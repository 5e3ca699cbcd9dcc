#include "daemon/store/keeper_link.h"

#include <fcntl.h>
#include <poll.h>

#include <algorithm>
#include <cerrno>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "daemon/log.h"
#include "daemon/store/descriptor_store.h"
#include "daemon/store/keeper.h"
#include "daemon/store/keeper_address.h"
#include "platform/directory.h"
#include "platform/errors.h"
#include "platform/process.h"
#include "platform/socket.h"
#include "platform/status_macros.h"
#include "platform/stopped_process.h"
#include "platform/text.h"

namespace gpumemd {

using keeper::Reply;
using keeper::Request;

absl::StatusOr<UniqueFd> LockKeeper(const std::string& directory,
                                    absl::Duration patience) {
  const std::string path = directory + kKeeperLockFile;
  UniqueFd file(
      open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600));
  if (!file.valid()) return ErrnoError("open " + Quote(path));
  const absl::Time deadline = absl::Now() + patience;
  // A record lock, which no child inherits.
  struct flock lock{.l_type = F_WRLCK, .l_whence = SEEK_SET};
  while (fcntl(file.get(), F_SETLK, &lock) != 0) {
    if (errno != EAGAIN && errno != EACCES) {
      return ErrnoError("lock " + Quote(path));
    }
    if (absl::Now() > deadline) {
      return absl::DeadlineExceededError(
          "a gpumemd that came for the keeper is stuck; end the process that "
          "has locked " +
          Quote(path));
    }
    absl::SleepFor(absl::Milliseconds(2));
  }
  return file;
}

absl::StatusOr<KeeperLink> KeeperLink::Connect(const std::string& directory) {
  absl::StatusOr<UniqueFd> socket = ConnectToKeeper(directory);
  if (absl::IsNotFound(socket.status())) {
    return absl::UnavailableError(socket.status().message());
  }
  RETURN_IF_ERROR(socket.status());
  return Greet(*std::move(socket));
}

absl::StatusOr<KeeperLink> KeeperLink::Greet(UniqueFd socket) {
  // Another user may have made the directory since it was checked.
  ASSIGN_OR_RETURN(const ucred peer, PeerCredentials(socket.get()));
  if (peer.uid != geteuid() && peer.uid != 0) {
    return absl::PermissionDeniedError(absl::StrFormat(
        "the keeper's socket belongs to user %d; run this as that user, or "
        "choose another directory with --dir or GPUMEMD_DIR",
        peer.uid));
  }
  KeeperLink link(std::move(socket));
  Request request;
  request.set_verb(Request::VERB_HELLO);
  ASSIGN_OR_RETURN(Received<Reply> reply, link.Ask(request));
  if (reply.message.version() != kKeeperProtocolVersion ||
      reply.descriptors.size() != 1) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "the running keeper speaks protocol %d, and this gpumemd %d; run "
        "the gpumemd that started it",
        reply.message.version(), kKeeperProtocolVersion));
  }
  link.hello_ = reply.message;
  link.pidfd_ = std::move(reply.descriptors[0]);
  link.pid_ = std::max(0, PidOf(link.pidfd()).value_or(0));
  return link;
}

bool KeeperLink::HasHungUp() const {
  pollfd end{.fd = socket_.get(), .events = POLLRDHUP};
  return !socket_.valid() || poll(&end, 1, 0) > 0;
}

absl::Status KeeperLink::List(
    absl::FunctionRef<void(uint64_t, UniqueFd)> take) {
  Request request;
  request.set_verb(Request::VERB_LIST);
  while (true) {
    ASSIGN_OR_RETURN(Received<Reply> reply, Ask(request));
    if (reply.descriptors.empty()) return absl::OkStatus();
    for (int i = 0; i < std::ssize(reply.descriptors); ++i) {
      request.set_after(reply.message.keys(i));
      take(request.after(), std::move(reply.descriptors[i]));
    }
  }
}

absl::StatusOr<UniqueFd> KeeperLink::FetchJournal() {
  Request request;
  request.set_verb(Request::VERB_LIST);
  request.set_first_only(true);
  ASSIGN_OR_RETURN(Received<Reply> reply, Ask(request));
  if (reply.descriptors.empty() || reply.message.keys(0) != kJournalKey) {
    return UniqueFd();
  }
  return std::move(reply.descriptors[0]);
}

absl::Status KeeperLink::Park(const std::map<uint64_t, int>& descriptors) {
  for (auto next = descriptors.begin(); next != descriptors.end();) {
    Request request;
    request.set_verb(Request::VERB_PARK);
    std::vector<int> batch;
    for (; next != descriptors.end() && batch.size() < kMaxPacketDescriptors;
         ++next) {
      request.add_keys(next->first);
      batch.push_back(next->second);
    }
    // The keeper reads its socket to the end, even after our death.
    RETURN_IF_ERROR(Tell(request, batch));
  }
  return absl::OkStatus();
}

absl::Status KeeperLink::Unpark(std::span<const uint64_t> keys) {
  while (!keys.empty()) {
    const auto batch = keys.first(std::min<size_t>(keys.size(), 1024));
    keys = keys.subspan(batch.size());
    Request request;
    request.set_verb(Request::VERB_UNPARK);
    request.mutable_keys()->Add(batch.begin(), batch.end());
    RETURN_IF_ERROR(Ask(request).status());
  }
  return absl::OkStatus();
}

absl::Status KeeperLink::DisconnectOthers() {
  Request request;
  request.set_verb(Request::VERB_DISCONNECT_OTHERS);
  return Ask(request).status();
}

absl::Status KeeperLink::Tell(const Request& request,
                              std::span<const int> descriptors) {
  if (!socket_.valid()) return absl::UnavailableError("no keeper runs");
  if (reply_due_) RETURN_IF_ERROR(Hear().status());
  RETURN_IF_ERROR(SendMessage(socket_.get(), request, descriptors));
  reply_due_ = true;
  return absl::OkStatus();
}

absl::StatusOr<Received<Reply>> KeeperLink::Hear() {
  reply_due_ = false;
  absl::Duration patience = kKeeperPatience;
  if (!AwaitReadable(socket_.get(), absl::Seconds(3))) {
    Log(LogLevel::kWarning, "KEEPER_SILENT", "",
        "the keeper does not answer; if it is stopped, continue it with `kill "
        "-CONT`, and do not kill it while no daemon runs");
    if (IsStopped(pid_)) patience = absl::ZeroDuration();
  }
  absl::StatusOr<Received<Reply>> reply =
      ReceiveMessage<Reply>(socket_.get(), patience);
  if (!reply.ok()) {
    faulty_ = !absl::IsUnavailable(reply.status());
    socket_.Reset();
    return WithContext(reply.status(), "the keeper failed");
  }
  // Not RESOURCE_EXHAUSTED, which says that the keeper has all that it had.
  if (reply->message.code() != 0) {
    faulty_ = true;
    return absl::InternalError("the keeper says: " + reply->message.message());
  }
  return reply;
}

absl::StatusOr<Received<Reply>> KeeperLink::Ask(const Request& request) {
  RETURN_IF_ERROR(Tell(request));
  return Hear();
}

}  // namespace gpumemd
