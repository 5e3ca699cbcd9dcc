#include "daemon/node/event_log.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "platform/text.h"
#include "proto/times.h"

namespace gpumemd {

void EventLog::Add(LogLevel level, const std::string& kind,
                   const std::string& resource, const std::string& message) {
  constexpr size_t kKept = 1024;
  Log(level, kind, resource, message);
  const std::lock_guard lock(mutex_);
  if (events_.size() == kKept) events_.pop_front();
  v1::Event& event = events_.emplace_back();
  event.set_sequence(++last_sequence_);
  *event.mutable_time() = ToProto(absl::Now());
  event.set_kind(kind);
  event.set_resource(resource);
  event.set_message(Printable(message));
  ++counts_[kind];
  added_.notify_all();
}

std::vector<v1::Event> EventLog::After(uint64_t sequence,
                                       absl::Duration wait) const {
  std::unique_lock lock(mutex_);
  added_.wait_for(lock, absl::ToChronoNanoseconds(wait),
                  [&] { return last_sequence_ > sequence; });
  return {std::ranges::upper_bound(events_, sequence, {}, &v1::Event::sequence),
          events_.end()};
}

uint64_t EventLog::last_sequence() const {
  const std::lock_guard lock(mutex_);
  return last_sequence_;
}

std::map<std::string, uint64_t> EventLog::counts() const {
  const std::lock_guard lock(mutex_);
  return counts_;
}

}  // namespace gpumemd
