#include "client/memory/connection.h"

#include <algorithm>
#include <thread>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "platform/errors.h"
#include "platform/text.h"

namespace gpumemd {

std::string NewRequestId() {
  static std::atomic<uint64_t> last = 0;
  return std::to_string(++last);
}

absl::Status Connection::Attempt(absl::FunctionRef<absl::Status(Link&)> work,
                                 absl::Duration patience) {
  RETURN_IF_ERROR(CheckOwn());
  absl::Time deadline = absl::InfiniteFuture();
  absl::Duration pause = absl::ZeroDuration();
  std::shared_ptr<Link> broken;
  while (true) {
    absl::StatusOr<std::shared_ptr<Link>> link = LinkAfter(broken);
    // Only a daemon that will not be back takes its sockets away.
    if (absl::IsNotFound(link.status())) {
      return WithDetail(
          absl::UnavailableError(absl::StrFormat(
              "no gpumemd runs in %s; start one with `gpumemctl up`, or set "
              "GPUMEMD_DIR to where one runs",
              Quote(directory_))),
          {kNoDaemon});
    }
    absl::Status status = link.ok() ? work(**link) : link.status();
    if (!absl::IsUnavailable(status)) return status;
    if (absl::Now() >= deadline) {
      if (DetailOf(status).reason == kDaemonSilent) return status;
      return absl::UnavailableError(absl::StrFormat(
          "the gpumemd in %s has stopped, and left a stale socket (%s); start "
          "it again with `gpumemctl up`",
          Quote(directory_), status.message()));
    }
    deadline = std::min(deadline, absl::Now() + patience);
    broken = std::move(link).value_or(nullptr);
    absl::SleepFor(pause);
    pause = std::min(2 * pause + absl::Milliseconds(1), absl::Milliseconds(50));
  }
}

uint64_t Connection::PollNudges() {
  const absl::StatusOr<std::shared_ptr<Link>> link = LinkAfter(nullptr);
  if (link.ok() && !(*link)->Poll()) LinkAfter(*link).IgnoreError();
  return nudges_;
}

std::shared_ptr<Link> Connection::LinkAtHand() {
  std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock.owns_lock()) return nullptr;  // Its owner may be connecting.
  std::shared_ptr<Link> link = link_;
  lock.unlock();
  if (link != nullptr && link->PollIfIdle()) return link;
  if (reconnecting_.exchange(true)) return nullptr;
  std::thread([self = shared_from_this(), broken = std::move(link)] {
    if (!IsExiting() && !self->LinkAfter(broken).ok()) {
      absl::SleepFor(absl::Milliseconds(100));
    }
    self->reconnecting_ = false;
  }).detach();
  return nullptr;
}

absl::Status Connection::CheckOwn() const {
  if (!inherited()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "this pool or client belongs to the process that this one was forked "
      "from; start this process with spawn or exec, and open it there");
}

absl::StatusOr<std::shared_ptr<Link>> Connection::LinkAfter(
    const std::shared_ptr<Link>& broken) {
  const std::lock_guard lock(mutex_);
  if (link_ != nullptr && link_ != broken) return link_;
  link_.reset();
  ASSIGN_OR_RETURN(link_, Link::Open(directory_, token_, nudges_));
  // We may have missed one meanwhile.
  if (!token_.empty()) ++nudges_;
  token_ = link_->token();
  return link_;
}

}  // namespace gpumemd
