#include "daemon/predecessor.h"

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "daemon/node/node.h"
#include "daemon/own_files.h"
#include "daemon/store/journal.h"
#include "daemon/store/keeper_link.h"
#include "daemon/store/ledger_file.h"
#include "platform/directory.h"
#include "platform/files.h"
#include "platform/process.h"
#include "platform/socket.h"
#include "platform/status_macros.h"
#include "proto/rpc_channel.h"

namespace gpumemd {
namespace {

// Its sockets, event loops and the ledger's files, and a few connections.
constexpr uint64_t kOwnDescriptors = 32;
// For a daemon to make a file again, or to replace its keeper.
constexpr absl::Duration kTimeToRestore = absl::Seconds(5);

absl::StatusOr<Journal> ParkedJournal(const std::string& directory) {
  ASSIGN_OR_RETURN(KeeperLink keeper, KeeperLink::Connect(directory));
  ASSIGN_OR_RETURN(const UniqueFd descriptor, keeper.FetchJournal());
  return Journal::Open(descriptor.get());
}

absl::Status CheckRoom(const std::string& directory, uint64_t limit) {
  absl::StatusOr<KeeperLink> keeper = KeeperLink::Connect(directory);
  const absl::Time deadline = absl::Now() + kTimeToRestore;
  for (; absl::IsUnavailable(keeper.status());
       keeper = KeeperLink::Connect(directory)) {
    if (!HasDaemon(directory) || IdOfPath(directory + kSystemdMark).exists()) {
      return absl::OkStatus();
    }
    if (absl::Now() > deadline) {
      return absl::FailedPreconditionError(
          "the running daemon's keeper cannot be reached, so its pools would "
          "be lost; kill the keeper, which `gpumemctl status` names, and the "
          "daemon starts another");
    }
    absl::SleepFor(absl::Milliseconds(10));
  }
  RETURN_IF_ERROR(keeper.status());
  uint64_t parked = 0;
  uint64_t processes = 0;
  RETURN_IF_ERROR(keeper->List([&](uint64_t, UniqueFd descriptor) {
    ++parked;
    if (PidOf(descriptor.get()).ok()) ++processes;
  }));
  const uint64_t needed =
      std::max(ListDirectory("/proc/self/fd").size() + parked + kOwnDescriptors,
               processes * Node::kDescriptorsPerProcess);
  if (needed <= limit) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "the node's pools and clients need %d descriptors, and this process may "
      "have %d; raise `ulimit -n`",
      needed, limit));
}

}  // namespace

std::optional<std::string> ConfigOfPredecessor(const std::string& directory) {
  const absl::StatusOr<Journal> journal = ParkedJournal(directory);
  if (!journal.ok()) return std::nullopt;
  return journal->ConfigPath();
}

void AwaitDisplacedDaemon(const std::string& directory) {
  if (HasDaemon(directory)) return;
  absl::StatusOr<Journal> journal = ParkedJournal(directory);
  const absl::Time deadline = absl::Now() + kTimeToRestore;
  while (journal.ok() && absl::IsAlreadyExists(journal->Lock()) &&
         !HasDaemon(directory) && absl::Now() < deadline) {
    absl::SleepFor(absl::Milliseconds(2));
  }
}

absl::Status CheckCanInherit(const std::string& directory,
                             uint64_t descriptor_limit) {
  RETURN_IF_ERROR(CheckRoom(directory, descriptor_limit));
  absl::Status journal = ParkedJournal(directory).status();
  if (journal.ok() || absl::IsFailedPrecondition(journal)) return journal;
  return LedgerFile::CheckVersion(directory + kLedgerFile);
}

absl::Status CheckNoGpuIsLost(const std::string& directory,
                              const MissingGpus& missing) {
  if (!missing.awaited) return absl::OkStatus();
  absl::StatusOr<UniqueFd> socket =
      ConnectTo(directory + kAdminSocket, SOCK_STREAM);
  if (!socket.ok()) return absl::OkStatus();
  const RpcChannel channel(*std::move(socket), "gpumemd.v1.AdminService");
  v1::Node old;
  if (!channel.Call(v1::GetNodeRequest(), old, kTimeToRestore).ok() ||
      !old.no_gpu_reason().empty()) {
    return absl::OkStatus();
  }
  return absl::FailedPreconditionError(
      "the running daemon stays, since it serves GPUs and this one cannot: " +
      missing.reason);
}

}  // namespace gpumemd
