#include "daemon/predecessor.h"

#include <set>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "daemon/ctl/admin_client.h"
#include "daemon/ledger/names.h"
#include "daemon/node/node.h"
#include "daemon/own_files.h"
#include "daemon/store/journal.h"
#include "daemon/store/keeper_link.h"
#include "daemon/store/ledger_file.h"
#include "platform/directory.h"
#include "platform/errors.h"
#include "platform/files.h"
#include "platform/process.h"
#include "platform/status_macros.h"
#include "platform/text.h"

namespace gpumemd {
namespace {

// Its sockets, event loops and the ledger's files, and a few connections.
constexpr uint64_t kOwnDescriptors = 32;
// For a daemon to make a file again, or to replace its keeper.
constexpr absl::Duration kTimeToRestore = absl::Seconds(5);
// For a daemon that holds the directory to open its sockets.
constexpr absl::Duration kTimeToStart = absl::Minutes(2);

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

// A GPU that the running daemon serves and that must not be dropped, in words;
// empty if there is none. It asks only what every release can answer.
absl::StatusOr<std::string> DescribeLoss(
    const std::string& directory,
    std::span<const std::unique_ptr<Backend>> backends, bool awaits_gpus) {
  ASSIGN_OR_RETURN(const AdminClient old, AdminClient::Connect(directory));
  ASSIGN_OR_RETURN(const auto listed,
                   old.List<v1::ListDevicesResponse>(v1::ListDevicesRequest()));
  std::set<std::string> dropped;
  for (const v1::Device& device : listed.devices()) {
    ASSIGN_OR_RETURN(std::string id, ParseDeviceName(device.name()));
    dropped.insert(std::move(id));
  }
  for (const auto& backend : backends) dropped.erase(backend->info().id);
  if (dropped.empty()) return "";
  // A pool that sleeps takes none of its GPU's bytes, but needs it to wake.
  ASSIGN_OR_RETURN(const auto held,
                   old.List<v1::ListPoolsResponse>(v1::ListPoolsRequest()));
  for (const v1::Pool& pool : held.pools()) {
    if (!dropped.contains(pool.device())) continue;
    return absl::StrFormat("%s, where pool %s lies", pool.device(),
                           Quote(PoolId(pool.name())));
  }
  return awaits_gpus ? *dropped.begin() : "";
}

std::string WhyAbsent(const MissingGpus& missing) {
  std::vector<std::string> causes = missing.unserved;
  if (!missing.reason.empty()) causes.push_back(missing.reason);
  if (!missing.awaited) {
    causes.emplace_back(
        "it needs a build with CUDA, and that GPU in its container and in its "
        "CUDA_VISIBLE_DEVICES");
  }
  return absl::StrJoin(causes, "; ");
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

absl::Status CheckNoGpuIsLost(
    const std::string& directory,
    std::span<const std::unique_ptr<Backend>> backends,
    const MissingGpus& missing) {
  const absl::Time deadline = absl::Now() + kTimeToStart;
  while (HasDaemon(directory)) {
    const absl::StatusOr<std::string> loss =
        DescribeLoss(directory, backends, missing.awaited);
    if (loss.ok()) {
      if (loss->empty()) break;
      return absl::FailedPreconditionError(absl::StrFormat(
          "the running daemon stays, since it serves %s, and this one cannot: "
          "%s. To go on without that GPU, stop the running daemon with "
          "SIGTERM, which keeps the pools, and then start this one",
          *loss, WhyAbsent(missing)));
    }
    // It may still be starting, or be stopping already.
    if (!absl::IsUnavailable(loss.status()) || absl::Now() > deadline) {
      return WithContext(
          loss.status(),
          "the running daemon stays, since it does not say which GPUs it "
          "serves; try again, or end it first, which keeps the pools");
    }
    absl::SleepFor(absl::Milliseconds(10));
  }
  return absl::OkStatus();
}

}  // namespace gpumemd
