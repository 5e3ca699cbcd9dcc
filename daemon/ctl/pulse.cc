#include "daemon/ctl/pulse.h"

#include <sys/socket.h>

#include "absl/strings/str_format.h"
#include "gpumemd/v1/admin_service.pb.h"
#include "platform/socket.h"
#include "platform/stopped_process.h"

namespace gpumemd {
namespace {

constexpr absl::Duration kInterval = absl::Seconds(1);
constexpr int kSilentSeconds = 8;

}  // namespace

Pulse::Pulse(const RpcChannel& channel, UniqueFd socket, pid_t daemon)
    : socket_(std::move(socket)), daemon_(daemon), thread_([this, &channel] {
        while (!silent_ && !done_.WaitForNotificationWithTimeout(kInterval)) {
          v1::Node node;
          silent_ = absl::IsDeadlineExceeded(channel.Call(
              v1::GetNodeRequest(), node, absl::Seconds(kSilentSeconds)));
        }
        if (silent_) shutdown(socket_.get(), SHUT_RDWR);
      }) {}

Pulse::~Pulse() {
  done_.Notify();
  shutdown(socket_.get(), SHUT_RDWR);
  thread_.join();
}

absl::Status Pulse::Explain(absl::Status result) const {
  if (result.ok() || !silent_) return result;
  if (IsStopped(daemon_)) {
    return absl::DeadlineExceededError(StoppedDaemon(daemon_));
  }
  return absl::DeadlineExceededError(absl::StrFormat(
      "the daemon has been silent for %d s, and may yet carry the command out; "
      "see its log, and if it stays so, kill it and start another, which keeps "
      "the pools",
      kSilentSeconds));
}

void SayWaiting(std::string_view cause) {
  absl::FPrintF(stderr, "gpumemctl: still waiting: %s\n", cause);
}

void SayIfSlow(int descriptor, std::string_view cause) {
  if (!AwaitReadable(descriptor, kSlow)) SayWaiting(cause);
}

}  // namespace gpumemd
