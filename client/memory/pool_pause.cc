// How a reader gets a writer to hold still while it copies.
#include "absl/time/clock.h"
#include "client/memory/pool_impl.h"
#include "gpumemd/pool.h"
#include "proto/times.h"

namespace gpumemd {

absl::Status Pool::PauseWriter(absl::Duration duration) {
  v1::PauseWriterRequest request;
  request.set_lease(impl_->terms_.lease);
  *request.mutable_duration() = ToProto(duration);
  v1::PauseWriterResponse response;
  return impl_->connection_.Call(request, response);
}

void Pool::YieldToReaders() {
  Connection& connection = impl_->connection_;
  if (connection.inherited()) return;
  const std::shared_ptr<Link> link = connection.LinkAtHand();
  if (link == nullptr) return;
  const uint64_t nudges = connection.nudges();
  if (impl_->nudges_yielded_to_.exchange(nudges) == nudges) return;
  v1::AwaitReadersRequest request;
  request.set_lease(impl_->terms_.lease);
  v1::AwaitReadersResponse response;
  // The daemon answers within one second, unless it is stopped or stuck.
  constexpr absl::Duration kPatience = absl::Seconds(2);
  const absl::Time deadline = absl::Now() + absl::Minutes(2);
  // A reader checks its copy, so going on early harms nothing.
  while (link->Call(request, response, kPatience).ok() && response.paused() &&
         absl::Now() < deadline) {
  }
}

}  // namespace gpumemd
