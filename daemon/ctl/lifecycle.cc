#include "daemon/ctl/lifecycle.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <tuple>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "daemon/ctl/admin_client.h"
#include "daemon/ctl/display.h"
#include "daemon/ctl/tables.h"
#include "daemon/orphan_words.h"
#include "daemon/own_files.h"
#include "daemon/store/keeper_address.h"
#include "platform/directory.h"
#include "platform/errors.h"
#include "platform/files.h"
#include "platform/process.h"
#include "platform/socket.h"
#include "platform/text.h"

namespace gpumemd {
namespace {

// The driver can take this long to start on a node with many GPUs.
constexpr absl::Duration kPatience = absl::Minutes(3);

absl::StatusOr<v1::Node> RunningNode(const std::string& directory) {
  ASSIGN_OR_RETURN(const AdminClient client, AdminClient::Connect(directory));
  return client.Call<v1::Node>(v1::GetNodeRequest());
}

// Waits for a daemon that has the directory but does not serve yet, or any
// more.
absl::StatusOr<v1::Node> SettledNode(const std::string& directory) {
  const absl::Time start = absl::Now();
  for (bool said = false;; absl::SleepFor(absl::Milliseconds(10))) {
    absl::StatusOr<v1::Node> node = RunningNode(directory);
    const absl::Duration waited = absl::Now() - start;
    if (!absl::IsUnavailable(node.status()) || !HasDaemon(directory) ||
        waited > kPatience) {
      return node;
    }
    if (waited > kSlow && !std::exchange(said, true)) {
      SayWaiting("a daemon is slow to start or to stop");
    }
  }
}

std::string ContentsOf(const UniqueFd& file) {
  return ReadFile("/proc/self/fd/" + std::to_string(file.get())).value_or("");
}

// The flags that give a daemon the config of the one which runs, or which last
// did unless `down` ended it. Without them, a restart would lift every quota
// and admit every user.
std::vector<std::string> InheritedConfig(const std::string& directory) {
  const UniqueFd file(
      open((directory + kLockFile).c_str(), O_RDONLY | O_CLOEXEC | O_NOFOLLOW));
  struct stat found{};
  const bool ours = fstat(file.get(), &found) == 0 && found.st_uid == geteuid();
  const std::string note = ours ? ContentsOf(file) : "";
  const std::string path = note.substr(0, note.find('\0'));
  const bool whole = !path.empty() && note.size() == path.size() + 1;
  if (whole) return {"--last-config", path};
  // The note may be cut or gone, so the keeper's comes first. 0.1.0 left none
  // there, wrote no terminator, and showed a `down` by removing its sockets.
  if (path.empty() || !IdOfPath(directory + kControlSocket).exists()) {
    return {"--keepers-config"};
  }
  return {"--keepers-config", "--last-config", path};
}

// `inherit` says what to do if `options` name no config.
absl::Status Launch(const UpOptions& options, bool inherit) {
  std::error_code ignored;
  std::filesystem::create_directories(options.directory, ignored);
  const std::string log_path = options.directory + kLogFile;
  const UniqueFd log(open(log_path.c_str(),
                          O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC | O_NOFOLLOW,
                          0600));
  if (!log.valid()) {
    return WithContext(ErrnoError("create " + Quote(log_path)),
                       "choose another directory with --dir or GPUMEMD_DIR");
  }
  const size_t old_log_bytes = lseek(log.get(), 0, SEEK_END);
  ASSIGN_OR_RETURN(auto ready, PacketSocketPair());
  SpawnOptions spawn{
      .program = ProgramDirectory() + "/gpumemd",
      .arguments = {"gpumemd", "--dir", options.directory, "--own-log",
                    "--ready-fd", "3"},
      // A service's settings, which would be taken for the daemon's own.
      .environment = {{"FDSTORE", "0"}},
      .descriptors = {{1, log.get()}, {2, log.get()}, {3, ready.second.get()}},
      .detach = true};
  if (options.take_over) spawn.arguments.emplace_back("--takeover");
  if (!options.config.empty()) {
    spawn.arguments.insert(spawn.arguments.end(), {"--config", options.config});
  } else if (inherit) {
    std::ranges::move(InheritedConfig(options.directory),
                      std::back_inserter(spawn.arguments));
  }
  ASSIGN_OR_RETURN(Child daemon, Child::Spawn(spawn));
  ready.second.Reset();
  const auto logged = [&] {
    // By its descriptor, since a long log is renamed.
    std::string text = ContentsOf(log);
    text.erase(0, old_log_bytes);
    absl::StripAsciiWhitespace(&text);
    return text;
  };
  if (!AwaitReadable(ready.first.get(), kSlow)) {
    SayWaiting("the daemon is slow to start\n" + logged());
  }
  const bool started = ReceivePacket(ready.first.get(), kPatience).ok();
  if (!started) daemon.Wait(absl::Seconds(10)).IgnoreError();
  const std::string said = logged();
  if (!started) {
    return absl::FailedPreconditionError("the daemon did not start:\n" + said);
  }
  daemon.Abandon();
  for (const absl::string_view line : absl::StrSplit(said, '\n')) {
    for (const char* event :
         {"CONFIG_INHERITED", "ENDS_AT_LOGOUT", "LEDGER_DAMAGED",
          "LEDGER_WRITE_FAILED", "PORT_CLOSED"}) {
      if (absl::StrContains(line, absl::StrFormat(" event=%s ", event))) {
        absl::FPrintF(stderr, "gpumemctl: %s\n", line);
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Up(const UpOptions& options) {
  absl::Status launched;
  absl::Status found = SettledNode(options.directory).status();
  if (absl::IsDeadlineExceeded(found)) return found;
  const bool running = found.ok();
  if (running && !options.take_over && !options.config.empty()) {
    return absl::AlreadyExistsError(absl::StrFormat(
        "gpumemd already runs in %s; add --takeover to replace it with one "
        "that has this configuration",
        Quote(options.directory)));
  }
  if (!running || options.take_over) {
    launched = Launch(options, /*inherit=*/true);
  }
  // Another `up` may have won the race, which is as good.
  const absl::StatusOr<v1::Node> node = SettledNode(options.directory);
  if (!node.ok() || options.take_over || !options.config.empty()) {
    RETURN_IF_ERROR(launched);
  }
  RETURN_IF_ERROR(node.status());
  std::string text =
      absl::StrFormat("gpumemd %s in %s (process %d)\n",
                      running && !options.take_over ? "already runs" : "runs",
                      node->directory(), node->pid());
  text += GpuTroubles(*node);
  for (const std::string& pool : node->lost_pools()) {
    text +=
        "lost with the last daemon and its keeper: " + Printable(pool) + "\n";
  }
  if (node->has_orphans()) text += OrphansInWords(node->orphans()) + "\n";
  Report(options.json, *node, text);
  return absl::OkStatus();
}

absl::Status Down(const std::string& directory, bool force, bool json) {
  absl::Status found = SettledNode(directory).status();
  if (absl::IsDeadlineExceeded(found)) return found;
  if (absl::IsUnavailable(found)) {
    // Pools may be parked, and only a daemon can say which.
    if (access((directory + kKeeperSocket).c_str(), F_OK) != 0 &&
        !ConnectToKeeper(directory).ok()) {
      if (IdOfPath(directory + kSystemdMark).exists()) {
        return absl::FailedPreconditionError(
            "no gpumemd runs, but systemd may hold its pools; start it with "
            "systemctl and run this again, or free them with `systemctl clean "
            "--what=fdstore gpumemd`");
      }
      // The next `up` starts with no config.
      std::ignore = truncate((directory + kLockFile).c_str(), 0);
      Report(json, google::protobuf::Empty(),
             "no gpumemd runs in " + Printable(directory) + "\n");
      return absl::OkStatus();
    }
    // Freeing them must not depend on a file that may be gone or wrong.
    absl::Status launched =
        Launch({.directory = directory}, /*inherit=*/!force);
    // A daemon whose sockets had been removed is as good.
    if (!launched.ok() && !SettledNode(directory).ok()) return launched;
  }
  ASSIGN_OR_RETURN(const AdminClient client, AdminClient::Connect(directory));
  v1::ShutdownRequest request;
  request.set_force(force);
  const absl::Status status =
      client.Call<google::protobuf::Empty>(request).status();
  // It may have gone before its answer had.
  if (!absl::IsUnavailable(status) && !absl::IsCancelled(status)) {
    RETURN_IF_ERROR(status);
  }
  // It waits for its keeper and its other children.
  if (client.daemon_pidfd() >= 0) {
    SayIfSlow(client.daemon_pidfd(), "the daemon is slow to free its memory");
  }
  if (client.daemon_pidfd() >= 0 &&
      !AwaitReadable(client.daemon_pidfd(), kPatience)) {
    return absl::DeadlineExceededError("the daemon has not ended; see " +
                                       Quote(directory + kLogFile));
  }
  if (!status.ok() && access((directory + kControlSocket).c_str(), F_OK) == 0) {
    return WithContext(status, "the daemon ended another way; try again");
  }
  Report(json, google::protobuf::Empty(),
         "gpumemd in " + Printable(directory) + " has stopped\n");
  return absl::OkStatus();
}

}  // namespace gpumemd
