#include "daemon/event_loop.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include "platform/errors.h"

namespace gpumemd {
namespace {

constexpr uint64_t kStopKey = 0;

}  // namespace

absl::StatusOr<std::unique_ptr<EventLoop>> EventLoop::Start() {
  std::unique_ptr<EventLoop> loop(new EventLoop);
  loop->epoll_.Reset(epoll_create1(EPOLL_CLOEXEC));
  loop->stop_.Reset(eventfd(0, EFD_CLOEXEC));
  epoll_event event{.events = EPOLLIN, .data = {.u64 = kStopKey}};
  if (epoll_ctl(loop->epoll_.get(), EPOLL_CTL_ADD, loop->stop_.get(), &event) !=
      0) {
    return ErrnoError("start an event loop");
  }
  loop->thread_ = std::thread(&EventLoop::Run, loop.get());
  return loop;
}

absl::StatusOr<EventLoop::Watch> EventLoop::Add(
    int fd, uint32_t events, std::function<void()> callback) {
  const std::lock_guard lock(mutex_);
  const uint64_t key = ++last_key_;
  epoll_event event{.events = events, .data = {.u64 = key}};
  if (epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd, &event) != 0) {
    return ErrnoError("watch a descriptor");
  }
  callbacks_[key] = std::move(callback);
  return Watch(this, [this, fd, key](void*) {
    const std::lock_guard lock(mutex_);
    epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, fd, nullptr);
    callbacks_.erase(key);
  });
}

void EventLoop::Stop() {
  if (!thread_.joinable()) return;
  eventfd_write(stop_.get(), 1);
  thread_.join();
}

void EventLoop::Run() {
  while (true) {
    // epoll takes ready descriptors in turn, so a busy one starves no other.
    epoll_event event{};
    if (epoll_wait(epoll_.get(), &event, 1, -1) != 1) continue;
    const uint64_t key = event.data.u64;
    if (key == kStopKey) return;
    std::function<void()> callback;
    {
      const std::lock_guard lock(mutex_);
      const auto found = callbacks_.find(key);
      if (found == callbacks_.end()) continue;
      callback = found->second;
    }
    callback();
  }
}

}  // namespace gpumemd
