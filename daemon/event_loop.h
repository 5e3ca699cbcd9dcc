#ifndef GPUMEMD_DAEMON_EVENT_LOOP_H_
#define GPUMEMD_DAEMON_EVENT_LOOP_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <thread>

#include "absl/status/statusor.h"
#include "platform/unique_fd.h"

namespace gpumemd {

// A thread that calls back when descriptors become ready. Thread-safe.
class EventLoop {
 public:
  // Watching ends when it is dropped, which must be before the descriptor is
  // closed. A callback that is already due may still run.
  using Watch = std::shared_ptr<void>;

  static absl::StatusOr<std::unique_ptr<EventLoop>> Start();
  ~EventLoop() { Stop(); }

  // `events` are epoll's.
  absl::StatusOr<Watch> Add(int fd, uint32_t events,
                            std::function<void()> callback);

  // No callback runs after this returns. Not to be called from one.
  void Stop();

 private:
  EventLoop() = default;
  void Run();

  UniqueFd epoll_;
  UniqueFd stop_;
  std::mutex mutex_;
  uint64_t last_key_ = 0;
  std::map<uint64_t, std::function<void()>> callbacks_;
  std::thread thread_;
};

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_EVENT_LOOP_H_
