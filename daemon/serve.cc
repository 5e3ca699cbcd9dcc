#include "daemon/serve.h"

#include <fcntl.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "daemon/home.h"
#include "daemon/node/admin_api.h"
#include "daemon/node/fault_marker.h"
#include "daemon/node/gpu_finder.h"
#include "daemon/node/janitor.h"
#include "daemon/node/logout.h"
#include "daemon/node/memory_api.h"
#include "daemon/own_files.h"
#include "daemon/predecessor.h"
#include "daemon/service/front_door.h"
#include "daemon/service/tcp_listeners.h"
#include "daemon/store/keeper_address.h"
#include "platform/directory.h"
#include "platform/errors.h"
#include "platform/process.h"
#include "platform/status_macros.h"
#include "platform/text.h"

namespace gpumemd {
namespace {

// Blocks the signals that the main thread waits for, and returns them.
sigset_t BlockSignals() {
  std::signal(SIGPIPE, SIG_IGN);
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGHUP, SIGINT, SIGTERM})
    sigaddset(&signals, signal);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  return signals;
}

void FindDevices(Node::Parts& parts) {
  GpuSearch search = FindGpus();
  parts.backends = std::move(search.backends);
  parts.missing_gpus = std::move(search.missing);
  parts.backends.push_back(NewHostBackend());
}

// How soon a file that was removed is back.
constexpr absl::Duration kPeriod = absl::Milliseconds(250);

// A daemon that systemd did not start would find no descriptor, and write off
// pools that are whole.
absl::Status FollowSystemdMark(const std::string& directory,
                               const DescriptorStore::Info& store) {
  const std::string mark = directory + kSystemdMark;
  if (store.kind == "systemd") {
    const UniqueFd file(
        open(mark.c_str(), O_CREAT | O_WRONLY | O_CLOEXEC, 0600));
    return file.valid() ? absl::OkStatus()
                        : ErrnoError("create " + Quote(mark));
  }
  if (access(mark.c_str(), F_OK) != 0) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "systemd holds this directory's pools; start the daemon with systemctl, "
      "or give the pools up by removing " +
      Quote(mark));
}

absl::Status OpenStores(Node::Parts& parts, const std::string& config_path) {
  // A keeper that runs has the pools, whatever systemd offers.
  if (parts.parked == nullptr || ConnectToKeeper(parts.directory).ok()) {
    parts.parked = NewKeeperStore(parts.directory);
  }
  RETURN_IF_ERROR(FollowSystemdMark(parts.directory, parts.parked->info()));
  ASSIGN_OR_RETURN(parts.retrieved, parts.parked->Retrieve());
  ASSIGN_OR_RETURN(OpenedLedger ledger,
                   OpenLedger(parts.directory + kLedgerFile, config_path,
                              *parts.parked, parts.retrieved));
  parts.records = std::move(ledger.records);
  parts.ledger_damage = std::move(ledger.damage);
  return absl::OkStatus();
}

// The running daemon. Each member uses only those above it.
class Daemon {
 public:
  Daemon(const ServeOptions& options, Home& home, std::unique_ptr<Node> node)
      : options_(options), home_(home), node_(std::move(node)) {}

  ~Daemon() {
    Locked([&] { node_->Stop(); });
    if (sockets_ != nullptr) sockets_->Stop();
    memory_server_.reset();
    admin_server_.reset();
    listeners_.reset();
    gpu_finder_.reset();
    fault_marker_.reset();
    janitor_.reset();
    if (deaths_ != nullptr) deaths_->Stop();
    // With no pool to come back to, nothing is left behind.
    // Whoever supervises a keeper will bring a daemon back, too.
    const bool clear =
        shut_down_ || (!handed_over_ && node_->ledger().pools().empty() &&
                       node_->ledger().orphans().empty() &&
                       !node_->vault().store().standalone);
    if (clear && door_ != nullptr) door_->RemoveSocketFiles();
    door_.reset();
    clients_.reset();
    if (home_.IsOurs()) {
      node_->vault().MendFile();
      // Only a Shutdown ends the configuration. Forgetting it after any other
      // stop would have the next `up` admit users whom it refuses.
      if (shut_down_) home_.Tend("");
    }
    if (clear) {
      node_->vault().Clear();
      if (home_.IsOurs()) unlink((node_->directory() + kSystemdMark).c_str());
    } else {
      node_->vault().MendStore().IgnoreError();
    }
    Log(LogLevel::kInfo, "STOPPED", "",
        clear ? "no pool is left"
              : "the pools are kept for the next daemon; `gpumemctl down "
                "--force` frees them");
  }

  absl::Status Start(const Config& config, bool took_over) {
    node_->vault().MendFile();
    ASSIGN_OR_RETURN(deaths_, EventLoop::Start());
    ASSIGN_OR_RETURN(sockets_, EventLoop::Start());
    clients_.emplace(*node_, *deaths_);
    RETURN_IF_ERROR(Locked([&] { return clients_->FollowRecovered(); }));
    sleeper_.emplace(*node_, *clients_);
    memory_api_.emplace(*node_, *clients_, *sleeper_);
    admin_api_.emplace(*node_, *clients_, *sleeper_, [this] {
      shut_down_ = true;
      kill(getpid(), SIGTERM);
    });
    janitor_.emplace(*node_, *sleeper_);
    fault_marker_.emplace(*node_);
    listeners_.emplace(*node_, *admin_api_, config);
    // The old daemon has gone, and its clients need this one more than a port.
    const absl::Status listening = listeners_->Open();
    if (!took_over) RETURN_IF_ERROR(listening);
    ReportClosedPort(listening);
    ASSIGN_OR_RETURN(memory_server_, GrpcServer::Start(*memory_api_));
    ASSIGN_OR_RETURN(admin_server_, GrpcServer::Start(*admin_api_));
    ReportReadiness();
    door_ = std::make_unique<FrontDoor>(
        FrontDoor::Parts{*node_, *clients_, *memory_api_, *memory_server_,
                         *admin_server_, [this] { return HandOver(); }},
        *sockets_);
    RETURN_IF_ERROR(door_->Configure(config));
    home_.Tend(options_.config_path);
    if (const std::string risk = LogoutRisk(); !risk.empty()) {
      node_->events().Add(LogLevel::kWarning, "ENDS_AT_LOGOUT", "",
                          risk + "; " + kLogoutRemedy);
    }
    Locked([&] { AnnounceStart(); });
    gpu_finder_.emplace(*node_, *fault_marker_);
    return absl::OkStatus();
  }

  void Reload(const absl::StatusOr<Config>& config) {
    const Config old = Locked([&] { return node_->config(); });
    absl::Status status = config.status();
    if (status.ok()) status = listeners_->CheckSameAddresses(*config);
    if (status.ok()) status = door_->Configure(*config);
    if (status.ok()) {
      node_->Configure(*config);
      ReportClosedPort(listeners_->ReloadTls(*config));
      node_->events().Add(LogLevel::kInfo, "CONFIG_RELOADED", "", "");
      return;
    }
    door_->Configure(old).IgnoreError();
    node_->events().Add(LogLevel::kError, "CONFIG_REFUSED", "",
                        "the old configuration stays: " + MessageOf(status));
  }

  // Restores whatever of the directory has been removed or changed.
  void TendDirectory() {
    absl::Status status = RestoreFiles();
    if (!status.ok() && directory_status_.ok()) {
      node_->events().Add(
          LogLevel::kError, "DIRECTORY_LOST", "",
          MessageOf(status) +
              "; the pools are kept, and the daemon keeps trying");
    }
    directory_status_ = std::move(status);
  }

  void ReportReadiness() {
    if (reported_ready_ || !node_->ready()) return;
    memory_server_->SetReady(true);
    admin_server_->SetReady(true);
    listeners_->ReportReadiness();
    reported_ready_ = true;
  }

  bool handed_over() const { return handed_over_; }

  // Returns whether a port is still closed.
  bool RetryPorts() {
    if (listeners_->all_open()) return false;
    if (!listeners_->Open().ok()) return true;
    node_->events().Add(LogLevel::kInfo, "PORTS_OPENED", "", "");
    return false;
  }

  // Returns only if the node's lock can be had, which is what a watchdog asks.
  void FeedWatchdog() {
    Locked([] { sd_notify(0, "WATCHDOG=1"); });
  }

 private:
  template <typename Work>
  std::invoke_result_t<Work> Locked(Work work) {
    const Node::Lock lock = node_->Acquire();
    return work();
  }

  void AnnounceStart() {
    const MissingGpus& missing = node_->missing_gpus();
    EventLog& events = node_->events();
    events.Add(
        LogLevel::kInfo, "STARTED", "",
        absl::StrFormat("gpumemd %s serves host memory and %d GPU(s) in %s%s%s",
                        GPUMEMD_VERSION, node_->backends().size() - 1,
                        node_->directory(), missing.reason.empty() ? "" : "; ",
                        missing.reason));
    if (missing.awaited) {
      events.Add(LogLevel::kError, "GPUS_AWAITED", "",
                 missing.reason + "; the daemon keeps trying");
    }
    for (const std::string& gpu : missing.unserved) {
      events.Add(LogLevel::kWarning, "GPU_NOT_SERVED", "", gpu);
    }
  }

  absl::Status RestoreFiles() {
    const bool reclaim = !home_.IsOurs();
    // That daemon may be restarting, and so hold no lock just now.
    if (reclaim && door_->IsDisplaced()) {
      return absl::AlreadyExistsError("another gpumemd has taken " +
                                      Quote(node_->directory()));
    }
    if (reclaim) RETURN_IF_ERROR(home_.Reclaim());
    home_.Tend(options_.config_path);
    if (options_.own_log) home_.TendLog();
    const DescriptorStore::Info store = Locked([&] {
      node_->vault().MendFile();
      return node_->vault().store();
    });
    FollowSystemdMark(node_->directory(), store).IgnoreError();
    // Only this thread changes the configuration.
    ASSIGN_OR_RETURN(const bool reopened, door_->Restore(node_->config()));
    if (reclaim || reopened) {
      node_->events().Add(LogLevel::kWarning, "FILE_RESTORED", "",
                          reopened ? "a socket had been removed"
                                   : "the lock file had been removed");
    }
    return absl::OkStatus();
  }

  void ReportClosedPort(const absl::Status& status) {
    if (status.ok()) return;
    node_->events().Add(LogLevel::kError, "PORT_CLOSED", "",
                        MessageOf(status) + "; the daemon keeps trying");
  }

  absl::Status HandOver() {
    if (node_->vault().store().kind != "keeper") {
      return absl::FailedPreconditionError(
          "systemd holds this daemon's pools; use `systemctl restart`");
    }
    RETURN_IF_ERROR(node_->vault().MendStore());
    handed_over_ = true;
    node_->Stop();
    kill(getpid(), SIGTERM);
    return absl::OkStatus();
  }

  const ServeOptions& options_;
  Home& home_;
  absl::Status directory_status_;
  bool reported_ready_ = false;
  std::atomic<bool> shut_down_ = false;
  std::atomic<bool> handed_over_ = false;
  const std::unique_ptr<Node> node_;
  // Apart, so that no flood of requests delays the end of a lease.
  std::unique_ptr<EventLoop> deaths_;
  std::unique_ptr<EventLoop> sockets_;
  std::optional<Clients> clients_;
  std::optional<Sleeper> sleeper_;
  std::optional<MemoryApi> memory_api_;
  std::optional<AdminApi> admin_api_;
  std::optional<Janitor> janitor_;
  std::optional<FaultMarker> fault_marker_;
  std::optional<GpuFinder> gpu_finder_;
  std::optional<TcpListeners> listeners_;
  std::unique_ptr<GrpcServer> memory_server_;
  std::unique_ptr<GrpcServer> admin_server_;
  std::unique_ptr<FrontDoor> door_;
};

// Returns whether a successor has taken over.
absl::StatusOr<bool> ServeUntilStopped(const ServeOptions& options) {
  Node::Parts parts{.directory = options.directory,
                    .parked = OfferedSystemdStore(),
                    .descriptor_limit = RaiseDescriptorLimit()};
  const sigset_t signals = BlockSignals();
  ASSIGN_OR_RETURN(const Config config, options.load_config());
  parts.config = config;
  RETURN_IF_ERROR(PrepareDirectory(options.directory));
  AwaitDisplacedDaemon(options.directory);
  // All that can be done while the old daemon still serves.
  if (options.take_over) {
    FindDevices(parts);
    RETURN_IF_ERROR(CheckNoGpuIsLost(options.directory, parts.backends,
                                     parts.missing_gpus));
    RETURN_IF_ERROR(FrontDoor::Rehearse(options.directory, config));
    RETURN_IF_ERROR(CheckCanInherit(options.directory, parts.descriptor_limit));
  }
  ASSIGN_OR_RETURN(Home home,
                   Home::Claim(options.directory, options.take_over));
  if (!options.take_over) FindDevices(parts);
  RETURN_IF_ERROR(OpenStores(parts, options.config_path));
  ASSIGN_OR_RETURN(std::unique_ptr<Node> node, Node::Recover(std::move(parts)));

  Daemon daemon(options, home, std::move(node));
  RETURN_IF_ERROR(daemon.Start(config, options.take_over));
  sd_notify(0, "READY=1");
  options.on_ready();

  uint64_t watchdog_microseconds = 0;
  const bool watched = sd_watchdog_enabled(0, &watchdog_microseconds) > 0;
  const timespec timeout = absl::ToTimespec(
      watched ? std::min(kPeriod, absl::Microseconds(watchdog_microseconds / 3))
              : kPeriod);
  absl::Duration pause = kPeriod;
  absl::Time next_retry;
  while (true) {
    if (absl::Now() >= next_retry) {
      pause = daemon.RetryPorts() ? std::min(2 * pause, absl::Seconds(30))
                                  : kPeriod / 2;
      next_retry = absl::Now() + pause;
    }
    const int signal = sigtimedwait(&signals, nullptr, &timeout);
    // Before a stop too, so that the next daemon finds what we leave.
    daemon.TendDirectory();
    daemon.ReportReadiness();
    if (signal == SIGINT || signal == SIGTERM) break;
    if (signal == SIGHUP) daemon.Reload(options.load_config());
    if (watched) daemon.FeedWatchdog();
  }
  sd_notify(0, "STOPPING=1");
  return daemon.handed_over();
}

}  // namespace

absl::Status Serve(const ServeOptions& options) {
  ASSIGN_OR_RETURN(const bool handed_over, ServeUntilStopped(options));
  if (handed_over && options.linger) {
    const sigset_t signals = BlockSignals();
    for (int signal = SIGHUP; signal == SIGHUP;) sigwait(&signals, &signal);
  }
  return absl::OkStatus();
}

}  // namespace gpumemd
