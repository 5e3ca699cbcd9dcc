#include "client/bench/processes.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <utility>

#include "absl/time/clock.h"
#include "platform/socket.h"
#include "platform/status_macros.h"

namespace gpumemd::bench {
namespace {

constexpr char kProgramName[] = "gpumemd-bench";
constexpr std::array kInterrupts = {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGPIPE};
constexpr int kPollMilliseconds = 50;
// Letting go of GPUs takes a while, and for ever if the driver is stuck.
constexpr absl::Duration kTimeToEnd = absl::Seconds(30);

std::atomic<int> interruption = 0;
bool heed_interrupts = true;

// Never destroyed, since that would wait for each again.
std::vector<Child>& SlowToEnd() {
  static auto* const children = new std::vector<Child>;
  return *children;
}

void NoteInterruption(int signal) {
  int none = 0;
  interruption.compare_exchange_strong(none, signal);
}

}  // namespace

void CatchInterrupts() {
  for (const int signal : kInterrupts) {
    // One that is ignored, as under nohup, stays so.
    if (std::signal(signal, NoteInterruption) == SIG_IGN) {
      std::signal(signal, SIG_IGN);
    }
  }
}

int Interruption() { return interruption; }

void FinishDespiteInterrupts() {
  heed_interrupts = false;
  // New processes inherit this. Each is in our process group for an instant.
  for (const int signal : kInterrupts) std::signal(signal, SIG_IGN);
}

bool IsCancelled() { return heed_interrupts && interruption != 0; }

void EndWithParent() {
  prctl(PR_SET_NAME, kProgramName);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  fcntl(kChannelToParent, F_SETFD, FD_CLOEXEC);
  // The parent may have ended already.
  pollfd hangup = {.fd = kChannelToParent};
  if (poll(&hangup, 1, 0) > 0) _exit(EXIT_FAILURE);
}

std::vector<pid_t> Survivors() {
  std::vector<pid_t> pids;
  for (Child& child : SlowToEnd()) {
    if (!child.Wait(absl::ZeroDuration()).ok()) pids.push_back(child.pid());
  }
  return pids;
}

absl::Status Processes::Add(std::vector<std::string> arguments, int output,
                            std::map<std::string, std::string> environment) {
  if (IsCancelled()) return absl::CancelledError("interrupted");
  ASSIGN_OR_RETURN(auto ends, PacketSocketPair());
  arguments.emplace(arguments.begin(), kProgramName);
  ASSIGN_OR_RETURN(
      Child child,
      Child::Spawn({.program = "/proc/self/exe",
                    .arguments = std::move(arguments),
                    .environment = std::move(environment),
                    .descriptors = {{STDOUT_FILENO, output},
                                    {kChannelToParent, ends.second.get()}},
                    .detach = true}));
  children_.push_back(std::move(child));
  channels_.push_back(std::move(ends.first));
  return absl::OkStatus();
}

absl::StatusOr<int> Processes::AwaitAny(const std::set<int>& indices,
                                        absl::Time deadline) const {
  std::vector<pollfd> watched(channels_.size(), {.fd = -1});
  for (const int index : indices) watched[index] = {channel(index), POLLIN};
  while (!IsCancelled()) {
    // Read first, so that an answer counts however long this was stopped.
    const bool late = absl::Now() > deadline;
    if (poll(watched.data(), watched.size(), kPollMilliseconds) > 0) {
      for (const int index : indices) {
        if (watched[index].revents != 0) return index;
      }
    }
    if (late) return absl::DeadlineExceededError("no process answered");
  }
  return absl::CancelledError("interrupted");
}

absl::StatusOr<int> Processes::ExitCode(int index) {
  return children_[index].Wait(kTimeToEnd);
}

void Processes::Kill() {
  for (const Child& child : children_) child.Signal(SIGKILL);
  const absl::Time deadline = absl::Now() + kTimeToEnd;
  for (Child& child : children_) {
    if (!child.Wait(deadline - absl::Now()).ok()) {
      SlowToEnd().push_back(std::move(child));
    }
  }
  children_.clear();
  channels_.clear();
}

}  // namespace gpumemd::bench
