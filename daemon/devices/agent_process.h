#ifndef GPUMEMD_DAEMON_DEVICES_AGENT_PROCESS_H_
#define GPUMEMD_DAEMON_DEVICES_AGENT_PROCESS_H_

#include <csignal>
#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "daemon/devices/agent.pb.h"
#include "platform/process.h"
#include "proto/packets.h"

namespace gpumemd {

// The daemon's end of an agent, which is killed and awaited with this object.
class AgentProcess {
 public:
  // It sees only the GPU `uuid`; or, if that is empty, all that we see.
  static absl::StatusOr<std::shared_ptr<AgentProcess>> Start(
      const std::string& uuid);

  AgentProcess(UniqueFd socket, Child child)
      : socket_(std::move(socket)), child_(std::move(child)) {}

  // One call at a time.
  absl::StatusOr<Received<agent::Reply>> Ask(
      agent::Request::Verb verb, uint64_t bytes = 0,
      std::span<const int> descriptors = {});
  // Thread-safe.
  void Release(const std::string& fabric_handle);
  void Kill() const { child_.Signal(SIGKILL); }
  // False once it has died, stopped answering, or failed to start CUDA.
  bool usable() const { return !broken_ && !HasEnded(child_.pidfd()); }

 private:
  const UniqueFd socket_;
  Child child_;
  bool broken_ = false;
};

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_DEVICES_AGENT_PROCESS_H_
