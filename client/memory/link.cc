#include "client/memory/link.h"

#include <fcntl.h>

#include <cerrno>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "platform/directory.h"
#include "platform/errors.h"
#include "platform/process.h"
#include "platform/stopped_process.h"
#include "platform/text.h"

namespace gpumemd {
namespace {

// The daemon answers on fd.sock at once, unless it is stopped or stuck.
constexpr absl::Duration kControlPatience = absl::Minutes(1);
constexpr absl::Duration kQuietWait = absl::Seconds(5);

}  // namespace

absl::StatusOr<std::shared_ptr<Link>> Link::Open(
    const std::string& directory, const std::string& old_token,
    std::atomic<uint64_t>& nudges) {
  ASSIGN_OR_RETURN(UniqueFd control,
                   ConnectTo(directory + kControlSocket, SOCK_SEQPACKET));
  auto link = std::make_shared<Link>(std::move(control), nudges);
  ASSIGN_OR_RETURN(const UniqueFd pidfd, OpenPidfd(getpid()));
  v1::ControlRequest request;
  request.mutable_hello()->set_token(old_token);
  request.mutable_hello()->set_command(
      Printable(program_invocation_short_name).substr(0, 1024));
  const int descriptor = pidfd.get();
  ASSIGN_OR_RETURN(const Received<v1::ControlReply> welcome,
                   link->Exchange(request, {&descriptor, 1}));
  link->token_ = welcome.message.token();
  link->device_files_.insert(welcome.message.device_files().begin(),
                             welcome.message.device_files().end());

  ASSIGN_OR_RETURN(UniqueFd socket,
                   ConnectTo(directory + kClientSocket, SOCK_STREAM));
  link->channel_exclusion_.emplace(socket.get());
  link->channel_.emplace(std::move(socket), "gpumemd.v1.MemoryService",
                         link->token_);
  return link;
}

absl::Status Link::Call(const RpcChannel::Message& request,
                        RpcChannel::Message& response,
                        absl::Duration patience) {
  const absl::Time start = absl::Now();
  absl::Status status =
      channel_->Call(request, response, patience, [&] { ExplainWait(start); });
  if (status.ok()) explained_ = false;
  // gRPC has many ways to say that the other end has gone.
  if (absl::IsCancelled(status) || absl::IsUnknown(status) ||
      absl::IsUnauthenticated(status) ||
      (absl::IsInternal(status) && !Poll())) {
    return absl::UnavailableError(status.message());
  }
  return status;
}

absl::StatusOr<Received<v1::ControlReply>> Link::Exchange(
    const v1::ControlRequest& request, std::span<const int> descriptors) {
  const std::lock_guard lock(mutex_);
  // A daemon that refuses the connection says why, and closes it.
  const bool sent = SendMessage(control_.get(), request, descriptors).ok();
  const absl::Time start = absl::Now();
  while (true) {
    while (sent && absl::Now() < start + kControlPatience &&
           !AwaitReadable(control_.get(), absl::Seconds(1))) {
      ExplainWait(start);
    }
    absl::StatusOr<Received<v1::ControlReply>> reply =
        ReceiveMessage<v1::ControlReply>(control_.get(), absl::ZeroDuration());
    if (absl::IsDeadlineExceeded(reply.status())) {
      // A late reply must not pass for the next one.
      shutdown(control_.get(), SHUT_RDWR);
      const std::string cause = CauseOfSilence();
      return WithDetail(
          absl::UnavailableError(cause.empty()
                                     ? "the daemon does not answer; see its log"
                                     : cause),
          {kDaemonSilent});
    }
    explained_ = false;
    RETURN_IF_ERROR(reply.status());
    if (reply->message.nudge()) {
      ++nudges_;
      continue;
    }
    const absl::Status status = StatusOf(reply->message);
    if (absl::IsUnauthenticated(status)) {
      return absl::UnavailableError(status.message());
    }
    RETURN_IF_ERROR(status);
    return reply;
  }
}

absl::Status Link::ProveAccess(const std::string& device) {
  const std::lock_guard lock(mutex_);
  const auto path = device_files_.find(device);
  if (path == device_files_.end() || proven_.contains(device)) {
    return absl::OkStatus();
  }
  const UniqueFd file(open(path->second.c_str(), O_RDWR | O_CLOEXEC));
  if (!file.valid()) {
    return absl::PermissionDeniedError(
        MessageOf(ErrnoError("open " + Quote(path->second))) +
        "; use a GPU that was assigned to this process");
  }
  v1::ControlRequest request;
  request.mutable_prove_access()->set_device(device);
  const int descriptor = file.get();
  RETURN_IF_ERROR(Exchange(request, {&descriptor, 1}).status());
  proven_.insert(device);
  return absl::OkStatus();
}

bool Link::Poll() {
  const std::lock_guard lock(mutex_);
  while (AwaitReadable(control_.get(), absl::ZeroDuration())) {
    if (!ReceivePacket(control_.get(), absl::ZeroDuration()).ok()) return false;
    ++nudges_;
  }
  return true;
}

bool Link::PollIfIdle() {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  return !lock.owns_lock() || Poll();
}

void Link::ExplainWait(absl::Time start) {
  if (absl::Now() - start < kQuietWait) return;
  const std::string cause = CauseOfSilence();
  if (cause.empty() || explained_.exchange(true)) return;
  absl::FPrintF(stderr, "gpumemd: still waiting: %s\n", cause);
}

std::string Link::CauseOfSilence() const {
  const pid_t daemon = PeerCredentials(control_.get()).value_or(ucred{}).pid;
  // In another container, or hidden from this user.
  if (!CanInspect(daemon)) {
    return "the daemon is busy or stopped; `gpumemctl status` says which";
  }
  return IsStopped(daemon) ? StoppedDaemon(daemon) : "";
}

}  // namespace gpumemd
