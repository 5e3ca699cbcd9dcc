#ifndef GPUMEMD_DAEMON_NODE_EVENT_LOG_H_
#define GPUMEMD_DAEMON_NODE_EVENT_LOG_H_

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "daemon/log.h"
#include "gpumemd/v1/admin_service.pb.h"

namespace gpumemd {

// The node's latest events. Each is logged too. Thread-safe.
class EventLog {
 public:
  void Add(LogLevel level, const std::string& kind, const std::string& resource,
           const std::string& message);

  // Those still kept after `sequence`. Waits up to `wait` for one.
  std::vector<v1::Event> After(uint64_t sequence, absl::Duration wait) const;
  uint64_t last_sequence() const;
  // How many of each kind there have been.
  std::map<std::string, uint64_t> counts() const;

 private:
  mutable std::mutex mutex_;
  mutable std::condition_variable added_;
  uint64_t last_sequence_ = 0;
  std::deque<v1::Event> events_;
  std::map<std::string, uint64_t> counts_;
};

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_NODE_EVENT_LOG_H_
