#include "platform/process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <optional>

#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "platform/errors.h"
#include "platform/files.h"
#include "platform/socket.h"
#include "platform/status_macros.h"
#include "platform/text.h"

namespace gpumemd {
namespace {

// The kernel's PF_ flags, as proc(5) shows them.
constexpr uint64_t kExiting = 0x4;
constexpr uint64_t kForkedWithoutExec = 0x40;
constexpr uint64_t kDumpingCore = 0x200;
constexpr uint64_t kKilledBySignal = 0x400;

// The number after "\n`key`:" in a file of /proc.
std::optional<int64_t> NumberAfter(const std::string& text,
                                   const std::string& key, int base) {
  const size_t at = text.find("\n" + key + ":");
  if (at == std::string::npos) return std::nullopt;
  return std::strtoull(text.c_str() + at + key.size() + 2, nullptr, base);
}

// A task that is gone counts as exiting.
uint64_t TaskFlags(const std::string& task) {
  const std::string stat = ReadFile(task + "/stat").value_or("");
  const std::vector<std::string> fields =
      absl::StrSplit(stat.substr(stat.rfind(')') + 1), ' ', absl::SkipEmpty());
  constexpr size_t kFlags = 6;
  return fields.size() > kFlags
             ? std::strtoull(fields[kFlags].c_str(), nullptr, 10)
             : kExiting;
}

bool HasPendingKill(const std::string& task) {
  const std::string status = ReadFile(task + "/status").value_or("");
  const int64_t pending = NumberAfter(status, "SigPnd", 16).value_or(0) |
                          NumberAfter(status, "ShdPnd", 16).value_or(0);
  return (pending & (int64_t{1} << (SIGKILL - 1))) != 0;
}

std::vector<char*> NullTerminated(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (std::string& string : strings) pointers.push_back(string.data());
  pointers.push_back(nullptr);
  return pointers;
}

std::vector<std::string> EnvironmentWith(
    const std::map<std::string, std::string>& added) {
  std::vector<std::string> entries;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string text = *entry;
    if (!added.contains(text.substr(0, text.find('=')))) {
      entries.push_back(text);
    }
  }
  for (const auto& [name, value] : added) {
    entries.push_back(absl::StrFormat("%s=%s", name, value));
  }
  return entries;
}

}  // namespace

absl::StatusOr<UniqueFd> OpenPidfd(pid_t pid) {
  UniqueFd pidfd(static_cast<int>(syscall(SYS_pidfd_open, pid, 0)));
  if (!pidfd.valid()) {
    return ErrnoError(errno == ENOSYS
                          ? "open a pidfd, which needs Linux 5.3 or later"
                          : "open a pidfd");
  }
  return pidfd;
}

absl::StatusOr<pid_t> PidOf(int pidfd) {
  ASSIGN_OR_RETURN(const std::string info,
                   ReadFile("/proc/self/fdinfo/" + std::to_string(pidfd)));
  const std::optional<int64_t> pid = NumberAfter(info, "Pid", 10);
  if (!pid) return absl::InvalidArgumentError("the descriptor is no pidfd");
  return static_cast<pid_t>(*pid);
}

bool HasEnded(int pidfd) { return AwaitReadable(pidfd, absl::ZeroDuration()); }

bool IsDying(pid_t pid) {
  const std::string tasks = absl::StrFormat("/proc/%d/task/", pid);
  // The first thread that is not exiting tells: a fatal signal or an exit
  // reaches all threads at once.
  const std::vector<std::string> threads = ListDirectory(tasks);
  for (const std::string& thread : threads) {
    // In this order, since a signal stops being pending before it is flagged.
    if (HasPendingKill(tasks + thread)) return true;
    const uint64_t flags = TaskFlags(tasks + thread);
    if ((flags & (kKilledBySignal | kDumpingCore)) != 0) return true;
    if ((flags & kExiting) == 0) return false;
  }
  return !threads.empty();
}

bool IsPlainFork(pid_t pid) {
  return (TaskFlags("/proc/" + std::to_string(pid)) & kForkedWithoutExec) != 0;
}

void EndAddressSpaceWithProcess() {
  // PR_FUTEX_HASH and its verbs, which older headers lack.
  constexpr int kFutexHash = 78;
  constexpr uint64_t kSetSlots = 1;
  constexpr uint64_t kGetSlots = 2;
  // The most that the kernel would choose.
  const uint64_t most = std::bit_ceil<uint64_t>(
      std::max<int64_t>(16, 4 * sysconf(_SC_NPROCESSORS_ONLN)));
  const int slots = prctl(kFutexHash, kGetSlots, 0L, 0L, 0L);
  if (slots >= 0 && static_cast<uint64_t>(slots) < most) {
    prctl(kFutexHash, kSetSlots, most, 0L, 0L);
  }
}

uint64_t RaiseDescriptorLimit() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  const rlimit raised{limit.rlim_max, limit.rlim_max};
  return setrlimit(RLIMIT_NOFILE, &raised) == 0 ? limit.rlim_max
                                                : limit.rlim_cur;
}

absl::StatusOr<Child> Child::Spawn(const SpawnOptions& options) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  int first_unused = STDERR_FILENO + 1;
  for (const auto& [theirs, ours] : options.descriptors) {
    posix_spawn_file_actions_adddup2(&actions, ours, theirs);
    first_unused = std::max(first_unused, theirs + 1);
  }
  if (!options.descriptors.contains(STDIN_FILENO)) {
    posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null",
                                     O_RDONLY, 0);
  }
  posix_spawn_file_actions_addclosefrom_np(&actions, first_unused);

  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t none;
  sigemptyset(&none);
  posix_spawnattr_setsigmask(&attributes, &none);
  posix_spawnattr_setflags(
      &attributes,
      POSIX_SPAWN_SETSIGMASK | (options.detach ? POSIX_SPAWN_SETSID : 0));

  std::vector<std::string> arguments = options.arguments;
  std::vector<std::string> environment = EnvironmentWith(options.environment);
  pid_t pid = 0;
  const int error = posix_spawn(&pid, options.program.c_str(), &actions,
                                &attributes, NullTerminated(arguments).data(),
                                NullTerminated(environment).data());
  posix_spawn_file_actions_destroy(&actions);
  posix_spawnattr_destroy(&attributes);
  if (error != 0) {
    errno = error;
    return ErrnoError("start " + Quote(options.program));
  }
  absl::StatusOr<UniqueFd> pidfd = OpenPidfd(pid);
  if (!pidfd.ok()) {
    kill(pid, SIGKILL);
    waitpid(pid, nullptr, 0);
    return pidfd.status();
  }
  return Child(pid, *std::move(pidfd));
}

Child::~Child() {
  if (!pidfd_.valid()) return;
  Signal(SIGKILL);
  // One that is stuck in the driver must not hold us up for ever.
  Wait(absl::Seconds(30)).IgnoreError();
}

void Child::Signal(int signal) const {
  syscall(SYS_pidfd_send_signal, pidfd_.get(), signal, nullptr, 0);
}

absl::StatusOr<int> Child::Wait(absl::Duration timeout) {
  if (exit_code_ >= 0) return exit_code_;
  if (!AwaitReadable(pidfd_.get(), timeout)) {
    return absl::DeadlineExceededError(
        absl::StrFormat("process %d is still running", pid_));
  }
  int status = 0;
  TEMP_FAILURE_RETRY(waitpid(pid_, &status, 0));
  exit_code_ = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
  return exit_code_;
}

}  // namespace gpumemd
