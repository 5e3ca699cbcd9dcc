// How a reader gets a writer to hold still while it copies.
#include <algorithm>

#include "daemon/node/memory_api.h"
#include "platform/status_macros.h"
#include "proto/times.h"

namespace gpumemd {

absl::Status MemoryApi::Handle(Context& context,
                               const v1::PauseWriterRequest& request,
                               v1::PauseWriterResponse&) {
  const Ledger& ledger = node_.ledger();
  ASSIGN_OR_RETURN(const Hold hold,
                   FindHold(ledger, context.process, request.lease()));
  if (hold.pool->tenant() != context.tenant || hold.lease->writer()) {
    return absl::PermissionDeniedError(
        "only a reader of a pool's own tenant may pause its writer");
  }
  const absl::Duration duration = FromProto(request.duration());
  if (duration < absl::ZeroDuration() || duration > absl::Minutes(1)) {
    return absl::InvalidArgumentError("a pause must last from 0 to 60 seconds");
  }
  const absl::Time now = absl::Now();
  pauses_[hold.id] = now + duration;
  std::erase_if(pauses_,
                [now](const auto& pause) { return pause.second <= now; });
  node_.Notify();
  for (const Id id : hold.pool->leases) {
    const ledger::Lease& lease = ledger.lease(id);
    if (lease.writer() && pauses_.contains(hold.id)) {
      clients_.Nudge(lease.process());
    }
  }
  return absl::OkStatus();
}

absl::Status MemoryApi::Handle(Context& context,
                               const v1::AwaitReadersRequest& request,
                               v1::AwaitReadersResponse& response) {
  const absl::Time deadline = absl::Now() + absl::Seconds(1);
  do {
    ASSIGN_OR_RETURN(const Hold hold, FindHold(node_.ledger(), context.process,
                                               request.lease()));
    response.set_paused(std::ranges::any_of(hold.pool->leases, [&](Id lease) {
      const auto pause = pauses_.find(lease);
      return pause != pauses_.end() && pause->second > absl::Now();
    }));
  } while (response.paused() && node_.Wait(context.lock, deadline));
  return node_.CheckRunning();
}

}  // namespace gpumemd
