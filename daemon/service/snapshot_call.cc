#include "daemon/service/snapshot_call.h"

#include <sys/stat.h>

#include <algorithm>
#include <climits>
#include <csignal>
#include <set>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "daemon/helper_process.h"
#include "platform/errors.h"
#include "platform/files.h"
#include "platform/socket.h"
#include "platform/status_macros.h"
#include "platform/text.h"

namespace gpumemd {
namespace {

// From Linux 6.5, and not in older headers.
constexpr int kPeerPidfd = 77;

struct Identity {
  ucred credentials;
  std::set<gid_t> groups;
  std::string capabilities;  // In hexadecimal.
};

absl::Status Refuse(const std::string& why) {
  return WithDetail(
      absl::FailedPreconditionError(
          "the daemon cannot write a file with your rights, since " + why +
          "; run `gpumemctl snapshot POOL PATH` on the node"),
      {"CANNOT_ACT_AS_CALLER"});
}

bool SameFile(const std::string& a, const std::string& b) {
  struct stat first = {};
  struct stat second = {};
  return stat(a.c_str(), &first) == 0 && stat(b.c_str(), &second) == 0 &&
         first.st_dev == second.st_dev && first.st_ino == second.st_ino;
}

// The words after `key` in a process's status.
std::vector<std::string> Field(const std::string& status,
                               const std::string& key) {
  const size_t at = status.find("\n" + key + ":");
  if (at == std::string::npos) return {};
  const size_t begin = at + key.size() + 2;
  return absl::StrSplit(status.substr(begin, status.find('\n', begin) - begin),
                        absl::ByAnyChar(" \t"), absl::SkipEmpty());
}

std::set<gid_t> GroupsIn(const std::string& status, gid_t primary) {
  std::set<gid_t> groups = {primary};
  for (const std::string& word : Field(status, "Groups")) {
    if (gid_t group = 0; absl::SimpleAtoi(word, &group)) groups.insert(group);
  }
  return groups;
}

absl::StatusOr<Identity> IdentityOf(const std::string& peer) {
  int socket = -1;
  if (!peer.starts_with("fd:") || !absl::SimpleAtoi(peer.substr(3), &socket)) {
    return Refuse("a caller over TCP is no user of this node");
  }
  ASSIGN_OR_RETURN(const ucred caller, PeerCredentials(socket));
  int descriptor = -1;
  socklen_t size = sizeof(descriptor);
  const bool nameable =
      getsockopt(socket, SOL_SOCKET, kPeerPidfd, &descriptor, &size) == 0 ||
      errno == ENOPROTOOPT;
  const UniqueFd pidfd(descriptor);

  const std::string process = absl::StrCat("/proc/", caller.pid);
  const std::string status = ReadFile(process + "/status").value_or("");
  const std::string own = ReadFile("/proc/self/status").value_or("");
  Identity identity = {caller, GroupsIn(status, caller.gid),
                       absl::StrJoin(Field(status, "CapEff"), "")};
  if (geteuid() != 0 && (caller.uid != geteuid() || caller.gid != getegid() ||
                         identity.groups != GroupsIn(own, getegid()))) {
    return Refuse("it runs with another user or groups, and not as root");
  }
  for (const char* view : {"/ns/mnt", "/ns/user", "/root"}) {
    if (!SameFile(process + view, std::string("/proc/self") + view)) {
      return Refuse("it does not see the same file system, as in a container");
    }
  }
  // What was read must be of the process that connected, as it was then.
  if (!nameable || (pidfd.valid() && HasEnded(pidfd.get())) ||
      Field(status, "Uid") != std::vector(4, absl::StrCat(caller.uid)) ||
      Field(status, "Gid") != std::vector(4, absl::StrCat(caller.gid))) {
    return Refuse("the process that connected has ended or changed its user");
  }
  return identity;
}

// Passes on the program's reports: "progress DONE TOTAL", and last "done BYTES
// STEP" or "error CODE MESSAGE".
absl::Status Relay(
    int socket, absl::FunctionRef<bool(const v1::SnapshotPoolResponse*)> send) {
  while (send(nullptr)) {
    const absl::StatusOr<Packet> packet =
        ReceivePacket(socket, absl::Milliseconds(50));
    if (absl::IsDeadlineExceeded(packet.status())) continue;
    if (!packet.ok()) {
      return absl::AbortedError(
          "gpumemd-snapshot ended without a result; see the daemon's log");
    }
    std::vector<std::string> words =
        absl::StrSplit(packet->bytes, absl::MaxSplits(' ', 2));
    words.resize(3);
    uint64_t first = 0;
    uint64_t second = 0;
    if (!absl::SimpleAtoi(words[1], &first)) continue;
    if (words[0] == "error") {
      return {static_cast<absl::StatusCode>(std::clamp<uint64_t>(first, 1, 16)),
              words[2]};
    }
    v1::SnapshotPoolResponse response;
    response.set_done(words[0] == "done");
    if (absl::SimpleAtoi(words[2], &second) && response.done()) {
      response.set_step(second);
    }
    response.set_written_bytes(first);
    response.set_total_bytes(response.done() ? first : second);
    if (send(&response) && response.done()) return absl::OkStatus();
  }
  return absl::CancelledError("the caller has left");
}

}  // namespace

absl::Status CallSnapshot(
    AdminApi& api, const std::string& peer,
    const v1::SnapshotPoolRequest& request,
    absl::FunctionRef<bool(const v1::SnapshotPoolResponse*)> send) {
  const std::string& path = request.path();
  if (!path.starts_with('/') || path.size() >= PATH_MAX ||
      path.find('\0') != std::string::npos) {
    return absl::InvalidArgumentError(
        Quote(path) +
        " is no absolute path; give one such as /data/job.safetensors");
  }
  v1::GetPoolRequest get_pool;
  get_pool.set_name(request.name());
  v1::Pool pool;
  RETURN_IF_ERROR(api.Call(get_pool, pool));
  v1::Node node;
  RETURN_IF_ERROR(api.Call(v1::GetNodeRequest(), node));

  ASSIGN_OR_RETURN(const Identity caller, IdentityOf(peer));
  // A closed connection's descriptor may by now be someone else's. If this
  // arrives, it was still the caller's when it was read.
  const v1::SnapshotPoolResponse started;
  if (!send(&started)) return absl::CancelledError("the caller has left");

  ASSIGN_OR_RETURN(auto sockets, PacketSocketPair());
  const std::string identity =
      absl::StrCat(caller.credentials.uid, ":", caller.credentials.gid, ":",
                   absl::StrJoin(caller.groups, ","), ":", caller.capabilities);
  ASSIGN_OR_RETURN(
      Child child,
      Child::Spawn({.program = ProgramDirectory() + "/gpumemd-snapshot",
                    .arguments = {"gpumemd-snapshot", "--for", identity, "save",
                                  "--", pool.name(), path},
                    .environment = {{"GPUMEMD_DIR", node.directory()}},
                    .descriptors = {{kHelperSocket, sockets.second.get()}}}));
  sockets.second.Reset();
  absl::Status status = Relay(sockets.first.get(), send);
  // It then removes what it has written.
  if (absl::IsCancelled(status)) child.Signal(SIGTERM);
  child.Wait(absl::Seconds(2)).IgnoreError();
  return status;
}

}  // namespace gpumemd
