#include "client/worker/registration/log_tap.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <optional>
#include <thread>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "platform/errors.h"
#include "platform/files.h"
#include "platform/nccl_library.h"
#include "platform/socket.h"
#include "platform/status_macros.h"
#include "platform/text.h"

namespace gpumemd {
namespace {

constexpr std::string_view kInfoMark = " NCCL INFO ";

std::set<std::string> WordsOf(const std::string& list) {
  return absl::StrSplit(absl::AsciiStrToUpper(list), ',', absl::SkipEmpty());
}

std::string ExpandPath(const std::string& pattern) {
  std::array<char, 1024> host{};
  gethostname(host.data(), host.size() - 1);
  const std::string name = host.data();
  return absl::StrReplaceAll(pattern, {{"%%", "%"},
                                       {"%h", name.substr(0, name.find('.'))},
                                       {"%p", std::to_string(getpid())}});
}

// A line does not name its subsystem, so this knows only the frequent ones.
std::string SubsystemOf(std::string_view message) {
  const auto has = [&](std::string_view words) {
    return message.find(words) != std::string_view::npos;
  };
  if (has(": opCount ")) return "COLL";
  if (has(" Bytes -> ") || message.starts_with("Best tuning")) return "TUNING";
  const bool of_buffers = message.starts_with("rank ") ||
                          message.starts_with("Proxy rank ") ||
                          message.starts_with("register comm ");
  return of_buffers && (has("regist") || has("buff")) ? "REG" : "";
}

// Has NCCL read its logging variables again, with `settings` in their place.
// The environment is left as it was, for the process's children.
absl::Status ConfigureLog(const std::map<std::string, std::string>& settings) {
  ASSIGN_OR_RETURN(void* nccl, NcclLibrary());
  void* reset = dlsym(nccl, "ncclResetDebugInitInternal");
  if (reset == nullptr) reset = dlsym(nccl, "ncclResetDebugInit");
  void* start = dlsym(nccl, "ncclGroupStart");
  void* end = dlsym(nccl, "ncclGroupEnd");
  if (reset == nullptr || start == nullptr || end == nullptr) {
    return absl::FailedPreconditionError(
        "this NCCL cannot redirect its log; install 2.24 or later");
  }
  std::map<std::string, std::optional<std::string>> before;
  for (const auto& [name, value] : settings) {
    const char* old = std::getenv(name.c_str());
    before[name] =
        old == nullptr ? std::nullopt : std::optional<std::string>(old);
    setenv(name.c_str(), value.c_str(), 1);
  }
  reinterpret_cast<void (*)()>(reset)();
  // They are read at the next attempt to log, which an empty group makes.
  reinterpret_cast<int (*)()>(start)();
  reinterpret_cast<int (*)()>(end)();
  for (const auto& [name, value] : before) {
    value ? setenv(name.c_str(), value->c_str(), 1) : unsetenv(name.c_str());
  }
  return absl::OkStatus();
}

void WriteAll(int file, std::string_view text) {
  while (!text.empty()) {
    const ssize_t written =
        TEMP_FAILURE_RETRY(write(file, text.data(), text.size()));
    if (written <= 0) return;
    text.remove_prefix(written);
  }
}

}  // namespace

LogWishes LogWishes::FromEnvironment() {
  LogWishes wishes;
  const std::string level = absl::AsciiStrToUpper(Environment("NCCL_DEBUG"));
  const std::set<std::string> levels =
      WordsOf(level + "," + Environment("NCCL_DEBUG_LEVELS"));
  if (level == "ABORT" || level == "TRACE") wishes.level_ = level;
  wishes.information_ = wishes.level_ != "INFO" || levels.contains("INFO") ||
                        levels.contains("ALL");
  wishes.warnings_ =
      wishes.information_ || levels.contains("WARN") || levels.contains("ATTN");
  wishes.information_after_warning_ =
      std::atoi(Environment("NCCL_WARN_ENABLE_DEBUG_INFO").c_str()) != 0;
  if (wishes.warnings_)
    wishes.path_ = ExpandPath(Environment("NCCL_DEBUG_FILE"));

  std::string list = Environment("NCCL_DEBUG_SUBSYS");
  if (list.empty()) list = "INIT,BOOTSTRAP,ENV";
  const bool excluded = list.starts_with('^');
  std::set<std::string> named = WordsOf(list.substr(excluded ? 1 : 0));
  const bool all = named.contains("ALL");
  if (excluded && all) named.clear();
  const bool inverted = excluded && !all;
  for (const char* ours : {"COLL", "NVLS", "REG", "TUNING"}) {
    const bool is_new =
        inverted ? named.erase(ours) > 0 : named.insert(ours).second;
    if (is_new && (excluded || !all)) wishes.added_.insert(ours);
  }
  wishes.subsystems_ = inverted && named.empty()
                           ? "ALL"
                           : (inverted ? "^" : "") + absl::StrJoin(named, ",");
  return wishes;
}

bool LogWishes::Wants(std::string_view line) {
  const size_t mark = line.find(kInfoMark);
  if (mark != std::string_view::npos) {
    return information_ &&
           !added_.contains(SubsystemOf(line.substr(mark + kInfoMark.size())));
  }
  if (warnings_ && information_after_warning_ &&
      line.find(" NCCL WARN ") != std::string_view::npos) {
    information_ = true;
  }
  return warnings_;
}

LogTap& LogTap::Get() {
  static LogTap* const tap = [] {
    auto* fresh = new LogTap;
    const std::lock_guard lock(fresh->mutex_);
    fresh->status_ = fresh->Start();
    return fresh;
  }();
  return *tap;
}

void LogTap::Add(const PathTracker::Range& range) {
  const std::lock_guard lock(mutex_);
  // Earlier lines are about what lay there before.
  Drain();
  tracker_.Add(range);
}

void LogTap::Remove(const PathTracker::Range& range) {
  const std::lock_guard lock(mutex_);
  tracker_.Remove(range);
}

void LogTap::Describe(const PathTracker::Range& range, BufferReport& report) {
  const std::lock_guard lock(mutex_);
  Drain();
  if (status_.ok()) return tracker_.Describe(range, report);
  report.path = BufferPath::kUnknown;
  report.reason = "NCCL's log is not being read: " + MessageOf(status_);
}

absl::Status LogTap::Start() {
  if (Environment("GPUMEMD_WATCH_NCCL") == "0") {
    return absl::FailedPreconditionError("GPUMEMD_WATCH_NCCL is 0");
  }
  wishes_ = LogWishes::FromEnvironment();
  // As NCCL does, this takes standard output if the file cannot be opened.
  users_file_.Reset(open(wishes_.path().c_str(),
                         O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666));
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC | O_NONBLOCK) != 0) {
    return ErrnoError("create a pipe");
  }
  pipe_.Reset(ends[0]);
  UniqueFd inlet(ends[1]);
  fcntl(pipe_.get(), F_SETPIPE_SZ, 1 << 20);
  // Before NCCL has the pipe, which would block it if nobody read.
  try {
    std::thread(&LogTap::Follow, this).detach();
  } catch (const std::system_error& error) {
    return absl::ResourceExhaustedError(error.what());
  }
  std::fflush(stdout);
  RETURN_IF_ERROR(ConfigureLog(
      {{"NCCL_DEBUG", wishes_.level()},
       {"NCCL_DEBUG_SUBSYS", wishes_.subsystems()},
       {"NCCL_DEBUG_FILE", "/proc/self/fd/" + std::to_string(inlet.get())}}));
  inlet.Reset();
  pollfd state{.fd = pipe_.get()};
  if (poll(&state, 1, 0) != 0) {
    std::string why = "NCCL did not open our pipe";
    std::map<std::string, std::string> settings;
    // NCCL empties the file that it opens.
    if (struct stat file{};
        fstat(users_file_.get(), &file) == 0 && file.st_size > 0) {
      settings["NCCL_DEBUG_FILE"] = Environment("NCCL_DEBUG_FILE") + ".2";
      why += ", and logs on in " + Quote(wishes_.path() + ".2");
    }
    RETURN_IF_ERROR(ConfigureLog(settings));
    return absl::FailedPreconditionError(why);
  }
  std::atexit([] {
    LogTap& tap = Get();
    if (getpid() != tap.owner_) return;
    const std::lock_guard lock(tap.mutex_);
    tap.Drain();
  });
  return absl::OkStatus();
}

void LogTap::Follow() {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  pthread_setname_np(pthread_self(), "gpumemd-nccllog");
  while (true) {
    AwaitReadable(pipe_.get(), absl::InfiniteDuration());
    const std::lock_guard lock(mutex_);
    Drain();
    if (!status_.ok()) return;
  }
}

void LogTap::Drain() {
  std::array<char, 16384> buffer;
  // No more than the pipe holds, so that a busy writer cannot keep us here.
  for (int reads = 0; status_.ok() && reads < 64; ++reads) {
    const ssize_t size = read(pipe_.get(), buffer.data(), buffer.size());
    if (size == 0) {
      status_ = absl::FailedPreconditionError("something else has reset it");
    }
    if (size <= 0) return;
    unfinished_line_.append(buffer.data(), size);
    std::string_view text = unfinished_line_;
    std::string for_user;
    for (size_t end = 0; (end = text.find('\n')) != std::string_view::npos;
         text.remove_prefix(end + 1)) {
      Take(text.substr(0, end), for_user);
    }
    unfinished_line_.erase(0, unfinished_line_.size() - text.size());
    WriteAll(users_file_.valid() ? users_file_.get() : STDOUT_FILENO, for_user);
  }
}

void LogTap::Take(std::string_view line, std::string& for_user) {
  if (wishes_.Wants(line)) for_user.append(line).push_back('\n');
  const size_t mark = line.find(kInfoMark);
  if (mark != std::string_view::npos) {
    tracker_.Feed(line.substr(mark + kInfoMark.size()));
  }
}

}  // namespace gpumemd
