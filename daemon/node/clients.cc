#include "daemon/node/clients.h"

#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/stat.h>

#include <algorithm>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "daemon/ledger/leases.h"
#include "daemon/ledger/names.h"
#include "daemon/ledger/pools.h"
#include "daemon/ledger/quota.h"
#include "platform/errors.h"
#include "platform/process.h"
#include "platform/status_macros.h"
#include "platform/text.h"

namespace gpumemd {
namespace {

constexpr size_t kMaxDeposits = 4;

absl::Status UnknownCaller() {
  return absl::UnauthenticatedError(
      "the call has no valid token; say Hello on fd.sock, and send its token "
      "as the metadata gpumemd-token");
}

bool IsSameFile(const struct statx& a, const struct statx& b) {
  // A container has device files of its own.
  if (S_ISCHR(a.stx_mode) && S_ISCHR(b.stx_mode)) {
    return a.stx_rdev_major == b.stx_rdev_major &&
           a.stx_rdev_minor == b.stx_rdev_minor;
  }
  return a.stx_dev_major == b.stx_dev_major &&
         a.stx_dev_minor == b.stx_dev_minor && a.stx_ino == b.stx_ino;
}

}  // namespace

absl::Status Clients::FollowRecovered() {
  std::vector<Id> recovered;
  for (const auto& [id, process] : node_.ledger().processes()) {
    RETURN_IF_ERROR(Follow(id, node_.vault().held(id)->descriptor.get()));
    if (process.record->heir_of() == 0) recovered.push_back(id);
  }
  for (const Id id : recovered) Reap(id);
  return absl::OkStatus();
}

absl::StatusOr<std::string> Clients::TenantOf(const ucred& peer) const {
  const Config& config = node_.config();
  for (const auto& [name, tenant] : config.tenants) {
    if (tenant.uids.contains(peer.uid)) return name;
  }
  for (const auto& [name, tenant] : config.tenants) {
    if (tenant.gids.contains(peer.gid)) return name;
  }
  if (config.admit_unlisted) return UnlistedTenant(peer.uid);
  return absl::PermissionDeniedError(absl::StrFormat(
      "user %d belongs to no tenant; an operator can add it to one in the "
      "daemon's configuration",
      peer.uid));
}

absl::StatusOr<const ProcessEntry*> Clients::Connect(
    const std::string& tenant, const ucred& peer,
    const v1::ControlRequest::Hello& hello, UniqueFd pidfd,
    std::function<void()> nudge, bool by_user) {
  ASSIGN_OR_RETURN(const pid_t pid, PidOf(pidfd.get()));
  if (pid != peer.pid) {
    return absl::PermissionDeniedError("the pidfd is not the caller's own");
  }
  const ProcessEntry* process =
      node_.ledger().FindProcessByToken(hello.token());
  // A process keeps its tenant and its leases when its user is moved, whether
  // or not the daemon restarts.
  const auto is_callers = [&](const ledger::Process& record) {
    return record.tenant() == tenant ||
           (by_user && record.uid() == peer.uid &&
            (record.by_user() || record.tenant() == UnlistedTenant(peer.uid)));
  };
  if (process == nullptr || !is_callers(*process->record) ||
      PidOf(node_.vault().held(process->id)->descriptor.get()).value_or(-1) !=
          pid) {
    ledger::Process record;
    record.set_tenant(tenant);
    record.set_by_user(by_user);
    record.set_uid(peer.uid);
    record.set_pid(pid);
    record.set_command(Printable(hello.command().substr(0, 64)));
    record.set_token(RandomToken());
    ASSIGN_OR_RETURN(const Id id, Add(record, std::move(pidfd)));
    process = node_.ledger().FindProcess(id);
  }
  Presence& presence = presence_.at(process->id);
  ++presence.connections;
  presence.nudge = std::move(nudge);
  presence.greeted_early = !node_.serves_gpus();
  return process;
}

void Clients::Disconnect(Id process) {
  const auto found = presence_.find(process);
  if (found == presence_.end()) return;
  Presence& presence = found->second;
  if (--presence.connections > 0) return;
  presence.disconnect_time = absl::Now();
  presence.nudge = nullptr;
  presence.deposits.clear();
  const ProcessEntry& entry = *node_.ledger().FindProcess(process);
  if (entry.leases.empty()) Forget(entry);
}

absl::StatusOr<const ProcessEntry*> Clients::Authenticate(
    const std::string& token) const {
  RETURN_IF_ERROR(node_.CheckRunning());
  const ProcessEntry* process = node_.ledger().FindProcessByToken(token);
  if (process == nullptr) return UnknownCaller();
  return process;
}

absl::Status Clients::AddHeir(Id process, UniqueFd pidfd) {
  const ProcessEntry* owner = node_.ledger().FindProcess(process);
  if (owner == nullptr) return UnknownCaller();
  ASSIGN_OR_RETURN(const pid_t pid, PidOf(pidfd.get()));
  const auto is_same = [&](Id heir) {
    return pid > 0 && !Ended(heir) &&
           node_.ledger().FindProcess(heir)->record->pid() == pid;
  };
  if (pid < 0 || std::ranges::any_of(owner->heirs, is_same)) {
    return absl::OkStatus();
  }
  ledger::Process record = *owner->record;
  record.clear_token();
  record.set_pid(pid);
  record.set_heir_of(process);
  return Add(record, std::move(pidfd)).status();
}

absl::Status Clients::ProveAccess(Id process, const std::string& device,
                                  int file) {
  if (!presence_.contains(process)) return UnknownCaller();
  RETURN_IF_ERROR(CheckDeviceExists(node_.policy(), device));
  const std::string path = node_.backend(device).device_file();
  struct statx wanted{};
  struct statx shown{};
  // O_PATH opens a file without asking anyone's permission. DONT_SYNC, since
  // a client's own file system could keep us waiting.
  if ((fcntl(file, F_GETFL) & (O_PATH | O_ACCMODE)) != O_RDWR ||
      statx(AT_FDCWD, path.c_str(), 0, STATX_BASIC_STATS, &wanted) != 0 ||
      statx(file, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_BASIC_STATS,
            &shown) != 0 ||
      !IsSameFile(wanted, shown)) {
    return absl::PermissionDeniedError(absl::StrFormat(
        "the descriptor is not %s, opened for reading and writing", path));
  }
  presence_.at(process).proven_devices.insert(device);
  return absl::OkStatus();
}

absl::Status Clients::CheckAccess(Id process, const std::string& device) const {
  const std::string path = node_.backend(device).device_file();
  if (path.empty() || presence_.at(process).proven_devices.contains(device)) {
    return absl::OkStatus();
  }
  // Only the reply to a hello names the device files.
  if (presence_.at(process).greeted_early) {
    return absl::UnavailableError("the daemon has found GPUs; say hello again");
  }
  return WithDetail(
      absl::PermissionDeniedError(absl::StrFormat(
          "the caller has not shown that it can open %s; use a GPU that was "
          "assigned to it",
          path)),
      {"DEVICE_NOT_ASSIGNED", {{"device", device}}});
}

absl::StatusOr<Id> Clients::Deposit(Id process, UniqueFd memory) {
  if (!presence_.contains(process)) return UnknownCaller();
  std::map<Id, SlowFd>& deposits = presence_.at(process).deposits;
  if (deposits.size() == kMaxDeposits) deposits.erase(deposits.begin());
  const Id id = node_.ledger().NewId();
  deposits[id] = ClosingInBackground(std::move(memory));
  return id;
}

absl::StatusOr<SlowFd> Clients::TakeDeposit(Id process, Id deposit) {
  auto found = presence_.at(process).deposits.extract(deposit);
  if (found.empty()) {
    return absl::UnavailableError("the deposit is gone; send it again");
  }
  return std::move(found.mapped());
}

void Clients::Nudge(Id process) {
  if (const auto& nudge = presence_.at(process).nudge) nudge();
}

void Clients::PostRequest(Id lease, Request request) {
  requests_[lease] = request;
  NudgeWriter(lease);
}

void Clients::EndRequest(Id lease) {
  const auto request = requests_.extract(lease);
  if (request && request.mapped().end > absl::Now()) NudgeWriter(lease);
}

std::vector<Clients::Request> Clients::RequestsOn(const PoolEntry& pool,
                                                  absl::Time now) const {
  std::vector<Request> in_force;
  for (const Id lease : pool.leases) {
    const auto found = requests_.find(lease);
    if (found != requests_.end() && found->second.end > now) {
      in_force.push_back(found->second);
    }
  }
  return in_force;
}

void Clients::NudgeWriter(Id reader_lease) {
  const Ledger& ledger = node_.ledger();
  NudgeWriterOf(*ledger.FindPool(ledger.lease(reader_lease).pool()));
}

void Clients::NudgeWriterOf(const PoolEntry& pool) {
  const Ledger& ledger = node_.ledger();
  for (const Id id : pool.leases) {
    if (ledger.lease(id).writer()) Nudge(ledger.lease(id).process());
  }
}

bool Clients::Reap(Id process) {
  const ProcessEntry& entry = *node_.ledger().FindProcess(process);
  const auto ended = [&](Id id) { return Ended(id); };
  if (!Ended(process) || !std::ranges::all_of(entry.heirs, ended)) return false;
  Forget(entry);
  return true;
}

std::string Clients::DescribeDying(Id process) const {
  const ProcessEntry& entry = *node_.ledger().FindProcess(process);
  const pid_t pid =
      PidOf(node_.vault().held(process)->descriptor.get()).value_or(0);
  const Presence& presence = presence_.at(process);
  // We cannot look into another pid namespace, but a death closes sockets.
  const bool dying =
      pid > 0 ? IsDying(pid)
              : presence.connections == 0 &&
                    absl::Now() - presence.disconnect_time < absl::Seconds(10);
  const std::string who = DescribeProcess(*entry.record);
  std::vector<std::string> heirs;
  if (Ended(process)) {
    for (const Id heir : entry.heirs) {
      heirs.push_back(
          DescribeProcess(*node_.ledger().FindProcess(heir)->record));
    }
  } else if (!dying) {
    return "";
  }
  if (heirs.empty()) return who + " is ending";
  return absl::StrFormat(
      "%s has ended, but its GPU work may run on until these, forked from it, "
      "have ended too: %s",
      who, absl::StrJoin(heirs, ", "));
}

absl::StatusOr<Id> Clients::Add(const ledger::Process& record, UniqueFd pidfd) {
  const Ledger& ledger = node_.ledger();
  const Policy& policy = node_.policy();
  const std::string& tenant = record.tenant();
  RETURN_IF_ERROR(
      CheckCount(tenant, "client processes", ledger.UsageOf(tenant).processes,
                 1, policy.For(tenant).max_connections, "max_connections"));
  if (ledger.total().processes >= policy.max_processes) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the node has reached its limit of %d clients; raise the daemon's "
        "limit on descriptors",
        policy.max_processes));
  }
  const Id id = ledger.NewId();
  Change change;
  *Put(change, ledger, id).mutable_process() = record;
  const auto held = std::make_shared<Held>(Held{std::move(pidfd)});
  absl::Status status = Follow(id, held->descriptor.get());
  if (status.ok()) status = node_.Commit(std::move(change), {{id, held}});
  if (status.ok()) return id;
  presence_.erase(id);
  return status;
}

absl::Status Clients::Follow(Id process, int pidfd) {
  ASSIGN_OR_RETURN(presence_[process].watch,
                   loop_.Add(pidfd, EPOLLIN, [this, process] {
                     const Node::Lock lock = node_.Acquire();
                     OnEnded(process);
                   }));
  return absl::OkStatus();
}

void Clients::OnEnded(Id process) {
  const ProcessEntry* entry = node_.ledger().FindProcess(process);
  if (entry == nullptr) return;
  presence_.at(process).watch.reset();
  const Id owner = entry->record->heir_of();
  if (owner != 0) Forget(*entry);
  Reap(owner != 0 ? owner : process);
}

void Clients::Forget(const ProcessEntry& process) {
  for (const Id lease : process.leases) EndRequest(lease);
  for (const Id heir : process.heirs) presence_.erase(heir);
  presence_.erase(process.id);
  node_.CommitFact(PlanEndProcess(node_.ledger(), process, absl::Now()));
}

bool Clients::Ended(Id process) const {
  return HasEnded(node_.vault().held(process)->descriptor.get());
}

}  // namespace gpumemd
