#ifndef GPUMEMD_DAEMON_DEVICES_FAULT_WATCH_H_
#define GPUMEMD_DAEMON_DEVICES_FAULT_WATCH_H_

#include <condition_variable>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "absl/status/status.h"
#include "daemon/devices/backend.h"
#include "platform/unique_fd.h"

namespace gpumemd {

// Follows one GPU's errors through a child, which it replaces if that dies. The
// child holds the GPU open, and has ended once this is destroyed.
class FaultWatch {
 public:
  // `on_fault` is called on this object's thread.
  FaultWatch(std::string uuid, FaultHandler on_fault);
  ~FaultWatch();

  // Why errors go unseen, if they do. Waits for the first child's answer.
  absl::Status status() const;

 private:
  void Run();
  // Returns why the child is of no more use, or OK when told to stop.
  absl::Status FollowChild();
  void SetStatus(const absl::Status& status);

  const std::string uuid_;
  const FaultHandler on_fault_;
  const UniqueFd stop_;
  mutable std::mutex mutex_;
  mutable std::condition_variable answered_;
  std::optional<absl::Status> status_;
  std::thread thread_;
};

// The life of that child. Returns when the daemon closes `socket`.
void RunFaultWatcher(int socket);

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_DEVICES_FAULT_WATCH_H_
