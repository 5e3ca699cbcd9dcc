#ifndef GPUMEMD_CLIENT_MEMORY_LINK_H_
#define GPUMEMD_CLIENT_MEMORY_LINK_H_

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "client/memory/fork_guard.h"
#include "gpumemd/v1/control.pb.h"
#include "proto/packets.h"
#include "proto/rpc_channel.h"

namespace gpumemd {

// The reason of the UNAVAILABLE that says a daemon is there, but silent.
inline constexpr char kDaemonSilent[] = "DAEMON_SILENT";

// Both sockets to one run of the daemon. Thread-safe. Once that has ended,
// every call is UNAVAILABLE.
class Link {
 public:
  // A call may wait an hour for consent, or copy a GPU's whole memory.
  static constexpr absl::Duration kCallPatience = absl::Hours(2);

  // Counts in `nudges` each time that the daemon says a pool should sleep.
  // NOT_FOUND if there is no socket; UNAVAILABLE if nobody answers there.
  static absl::StatusOr<std::shared_ptr<Link>> Open(
      const std::string& directory, const std::string& old_token,
      std::atomic<uint64_t>& nudges);

  Link(UniqueFd control, std::atomic<uint64_t>& nudges)
      : control_(std::move(control)), nudges_(nudges) {}

  const std::string& token() const { return token_; }

  absl::Status Call(const RpcChannel::Message& request,
                    RpcChannel::Message& response,
                    absl::Duration patience = kCallPatience);
  absl::StatusOr<Received<v1::ControlReply>> Exchange(
      const v1::ControlRequest& request, std::span<const int> descriptors = {});

  // Shows the daemon that this process may use the device.
  absl::Status ProveAccess(const std::string& device);
  // Takes in the nudges that have come. False if the daemon is gone.
  bool Poll();
  // The same, but leaves that to any exchange that is under way.
  bool PollIfIdle();

 private:
  // For a call that has waited since `start`. Says on standard error if the
  // daemon is stopped, or may be, once until it answers again.
  void ExplainWait(absl::Time start);
  // Empty if the daemon is known to be running.
  std::string CauseOfSilence() const;

  const UniqueFd control_;
  std::atomic<uint64_t>& nudges_;
  std::atomic<bool> explained_ = false;
  const ForkExclusion control_exclusion_{control_.get()};
  std::optional<ForkExclusion> channel_exclusion_;
  std::optional<RpcChannel> channel_;
  std::string token_;
  std::map<std::string, std::string> device_files_;
  // Lets one exchange run at a time, and guards `proven_`.
  std::recursive_mutex mutex_;
  std::set<std::string> proven_;
};

}  // namespace gpumemd

#endif  // GPUMEMD_CLIENT_MEMORY_LINK_H_
