#include "daemon/node/memory_api.h"

#include <fcntl.h>

#include <algorithm>

#include "absl/strings/str_format.h"
#include "daemon/ledger/contents.h"
#include "daemon/ledger/moved_users.h"
#include "daemon/ledger/names.h"
#include "daemon/ledger/pools.h"
#include "daemon/ledger/quota.h"
#include "daemon/ledger/sleep.h"
#include "daemon/node/eviction.h"
#include "daemon/node/paging.h"
#include "daemon/node/stranded.h"
#include "platform/errors.h"
#include "platform/status_macros.h"
#include "platform/text.h"
#include "proto/limits.h"
#include "proto/times.h"
#include "proto/validation.h"

namespace gpumemd {
namespace {

using Outcome = Opening::Outcome;

constexpr absl::Duration kLongestWait = absl::Seconds(1);

absl::Time DeadlineOf(const google::protobuf::Duration& wait) {
  return absl::Now() + std::min(FromProto(wait), kLongestWait);
}

}  // namespace

absl::Status MemoryApi::Enter(const std::string& token, Context& context) {
  ASSIGN_OR_RETURN(const ProcessEntry* caller, clients_.Authenticate(token));
  context.process = caller->id;
  context.tenant = caller->record->tenant();
  // Each call that waits holds a thread.
  uint64_t& calls = calls_[context.tenant];
  RETURN_IF_ERROR(CheckCount(
      context.tenant, "calls in progress", calls, 1,
      uint64_t{64} + node_.policy().For(context.tenant).max_connections,
      "max_connections"));
  ++calls;
  return absl::OkStatus();
}

absl::Status MemoryApi::Handle(Context& context,
                               const v1::OpenPoolRequest& request,
                               v1::OpenPoolResponse& response) {
  const Ledger& ledger = node_.ledger();
  // The caller has started CUDA, so we may be able to by now.
  if (request.pool().device().starts_with("GPU-") && !node_.serves_gpus()) {
    node_.SearchForGpus(context.lock);
  }
  const absl::Time deadline = DeadlineOf(request.wait());
  while (true) {
    RETURN_IF_ERROR(node_.CheckRunning());
    const ProcessEntry* caller = ledger.FindProcess(context.process);
    if (caller == nullptr) return absl::UnavailableError("the caller has left");
    RETURN_IF_ERROR(FollowUser(*caller->record, request));
    RETURN_IF_ERROR(DropSuspectCache(node_, context.tenant, request.pool_id()));
    ASSIGN_OR_RETURN(Opening opening, PlanOpen(ledger, node_.policy(), *caller,
                                               request, absl::Now()));
    RETURN_IF_ERROR(
        clients_.CheckAccess(context.process, request.pool().device()));
    if (opening.outcome == Outcome::kWriterHolds &&
        clients_.Reap(ledger.lease(opening.lease).process())) {
      continue;
    }
    const bool moving = sleeper_.IsMoving(opening.pool);
    if (opening.outcome == Outcome::kElsewhere && !moving) {
      RETURN_IF_ERROR(WithContext(
          StepTowards(context.lock, request.pool().device(),
                      std::move(opening)),
          "cannot move pool " + Quote(request.pool_id()) + " to this GPU"));
      continue;
    }
    if (opening.outcome == Outcome::kAsleep && !moving) {
      absl::Status woke = sleeper_.Wake(context.lock, opening.pool).status();
      if (woke.ok() || absl::IsAborted(woke) ||
          (absl::IsResourceExhausted(woke) &&
           AwaitDying(context.lock, request.pool().device()))) {
        continue;
      }
      return woke;
    }
    if (opening.outcome == Outcome::kGranted && !moving) {
      RETURN_IF_ERROR(node_.Commit(std::move(opening.change)));
      ASSIGN_OR_RETURN(const Hold hold,
                       FindHold(ledger, context.process, opening.lease));
      if (sleeper_.IsRequested(opening.pool) ||
          (hold.lease->writer() &&
           !clients_.RequestsOn(*hold.pool, absl::Now()).empty())) {
        clients_.Nudge(context.process);
      }
      response.set_lease(hold.id);
      response.set_writer(hold.lease->writer());
      *response.mutable_contents() = Read(hold, 0);
      v1::Pool& pool = *response.mutable_pool();
      *pool.mutable_labels() = hold.pool->resource().labels();
      pool.set_suspect(hold.pool->resource().suspect());
      return absl::OkStatus();
    }
    if (!node_.Wait(context.lock, deadline)) {
      *response.mutable_obstacle() = Explain(opening, request);
      return node_.CheckRunning();
    }
  }
}

absl::Status MemoryApi::StepTowards(Node::Lock& lock, const std::string& device,
                                    Opening opening) {
  const PoolEntry& pool = *node_.ledger().FindPool(opening.pool);
  if (!pool.awake()) return node_.Commit(std::move(opening.change));
  if (IsStranded(node_, pool)) {
    return ReplaceStranded(node_, lock, pool.id, device);
  }
  return sleeper_.Sleep(lock, pool.id, /*discard=*/false, absl::Now()).status();
}

absl::Status MemoryApi::FollowUser(const ledger::Process& caller,
                                   const v1::OpenPoolRequest& request) {
  ASSIGN_OR_RETURN(
      const Change move,
      PlanFollowUser(node_.ledger(), node_.policy(), caller, request));
  if (move.put().empty()) return absl::OkStatus();
  RETURN_IF_ERROR(node_.Commit(move));
  for (const ledger::Record& record : move.put()) {
    node_.events().Add(
        LogLevel::kInfo, "POOL_MOVED", record.pool().resource().name(),
        "it has followed its user from tenant " + UnlistedTenant(caller.uid()));
  }
  return absl::OkStatus();
}

v1::Obstacle MemoryApi::Explain(const Opening& opening,
                                const v1::OpenPoolRequest& request) {
  const std::string pool = "pool " + Quote(request.pool_id());
  v1::Obstacle obstacle;
  if (opening.outcome == Outcome::kUnpublished) {
    obstacle.set_reason(pool + " has not been published");
  } else if (opening.outcome != Outcome::kWriterHolds) {
    obstacle.set_reason(pool + " is being moved to or from host memory");
    obstacle.set_passing(true);
  } else {
    const Id writer = node_.ledger().lease(opening.lease).process();
    const std::string dying = clients_.DescribeDying(writer);
    obstacle.set_passing(!dying.empty());
    obstacle.set_reason(
        dying.empty()
            ? pool + " is being written by " +
                  DescribeProcess(*node_.ledger().FindProcess(writer)->record)
            : "the last writer of " + pool + ", " + dying);
  }
  return obstacle;
}

absl::Status MemoryApi::Handle(Context& context,
                               const v1::ClosePoolRequest& request,
                               v1::ClosePoolResponse&) {
  if (FindHold(node_.ledger(), context.process, request.lease()).ok()) {
    clients_.EndRequest(request.lease());
    node_.CommitFact(
        PlanEndLeases(node_.ledger(), {request.lease()}, absl::Now()));
  }
  return absl::OkStatus();
}

absl::Status MemoryApi::Handle(Context& context,
                               const v1::ReadPoolRequest& request,
                               v1::ReadPoolResponse& response) {
  const absl::Time deadline = DeadlineOf(request.wait());
  Hold hold;
  do {
    ASSIGN_OR_RETURN(
        hold, FindHold(node_.ledger(), context.process, request.lease()));
  } while (hold.pool->resource().version() < request.min_version() &&
           node_.Wait(context.lock, deadline));
  *response.mutable_contents() = Read(hold, request.cursor());
  response.set_sleep_requested(sleeper_.IsRequested(hold.pool->id));
  response.set_deleted(hold.pool->resource().deleted());
  return absl::OkStatus();
}

absl::Status MemoryApi::Handle(Context& context,
                               const v1::KeepPoolRequest& request,
                               v1::KeepPoolResponse& response) {
  ASSIGN_OR_RETURN(const Hold hold,
                   FindHold(node_.ledger(), context.process, request.lease()));
  if (!hold.lease->writer()) {
    return FindWriteHold(node_.ledger(), context.process, hold.id).status();
  }
  ASSIGN_OR_RETURN(Change change,
                   PlanKeepPool(node_.ledger(), *hold.pool, request));
  RETURN_IF_ERROR(node_.Commit(std::move(change)));
  const v1::Pool& kept = hold.pool->resource();
  v1::Pool& pool = *response.mutable_pool();
  pool.set_device(kept.device());
  pool.set_durable(kept.durable());
  *pool.mutable_labels() = kept.labels();
  *pool.mutable_shared_with() = kept.shared_with();
  if (kept.has_ttl()) *pool.mutable_ttl() = kept.ttl();
  return absl::OkStatus();
}

absl::Status MemoryApi::Handle(Context& context,
                               const v1::UnlinkPoolRequest& request,
                               v1::UnlinkPoolResponse&) {
  ASSIGN_OR_RETURN(const Hold hold,
                   FindHold(node_.ledger(), context.process, request.lease()));
  if (!hold.lease->writer()) {
    return FindWriteHold(node_.ledger(), context.process, hold.id).status();
  }
  RETURN_IF_ERROR(
      node_.Commit(PlanDeletePools(node_.ledger(), {&hold.pool, 1})));
  clients_.Nudge(context.process);
  return absl::OkStatus();
}

absl::Status MemoryApi::Handle(Context& context,
                               const v1::ListVisiblePoolsRequest& request,
                               v1::ListVisiblePoolsResponse& response) {
  ASSIGN_OR_RETURN(Page page,
                   Page::Parse(request.page_size(), request.page_token()));
  for (const auto& [id, pool] : node_.ledger().pools()) {
    if (!IsVisibleTo(pool, context.tenant) || !page.Admit(Page::KeyOf(id))) {
      continue;
    }
    v1::Pool& listed = *response.add_pools() =
        DescribePool(node_.ledger(), pool);
    if (pool.tenant() != context.tenant) {
      listed.clear_holders();
      listed.clear_shared_with();
    }
    page.Count(listed.ByteSizeLong());
  }
  response.set_next_page_token(page.next_token());
  response.set_tenant(TenantName(context.tenant));
  return absl::OkStatus();
}

absl::Status MemoryApi::Handle(Context& context,
                               const v1::CreateSegmentRequest& request,
                               v1::CreateSegmentResponse& response) {
  SlowFd given;  // Outlives its duplicate in `deposit`, if that is refused.
  std::shared_ptr<const Held> deposit;
  if (request.deposit() != 0) {
    ASSIGN_OR_RETURN(given,
                     clients_.TakeDeposit(context.process, request.deposit()));
    UniqueFd memory(fcntl(given->get(), F_DUPFD_CLOEXEC, 0));
    if (!memory.valid()) return ErrnoError("keep a deposit");
    deposit =
        std::make_shared<Held>(Held{std::move(memory), request.size_bytes()});
  } else if (request.replaces() != 0 && !request.validate_only()) {
    return absl::InvalidArgumentError("only a deposit can replace a segment");
  }
  RETURN_IF_ERROR(CheckRequestId(request.request_id()));
  if (request.size_bytes() == 0 || request.size_bytes() > kMaxSegmentBytes) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "a segment must have between 1 byte and %s, not %s",
        FormatBytes(kMaxSegmentBytes), FormatBytes(request.size_bytes())));
  }
  ASSIGN_OR_RETURN(
      const Hold hold,
      FindWriteHold(node_.ledger(), context.process, request.lease()));
  const std::string device = hold.pool->device();
  absl::StatusOr<Id> id = TrySegment(context, request, deposit);
  if (absl::IsResourceExhausted(id.status()) &&
      (AwaitDying(context.lock, device) || node_.vault().FreeAbandoned())) {
    id = TrySegment(context, request, deposit);
  }
  while (!id.ok() &&
         EvictCache(node_, sleeper_, id.status(),
                    {context.tenant, device, request.size_bytes()})) {
    id = TrySegment(context, request, deposit);
  }
  if (!id.ok() || request.validate_only()) return id.status();
  v1::Segment& segment = *response.mutable_segment();
  segment.set_id(*id);
  segment.set_size_bytes(node_.ledger().segment(*id).bytes());
  AddFabricHandle(segment);
  return absl::OkStatus();
}

absl::StatusOr<Id> MemoryApi::TrySegment(
    Context& context, const v1::CreateSegmentRequest& request,
    const std::shared_ptr<const Held>& deposit) {
  Ledger& ledger = node_.ledger();
  std::shared_ptr<const Held> memory;
  // Twice: before the slow call, and on what has changed by its end.
  while (true) {
    ASSIGN_OR_RETURN(const Hold hold,
                     FindWriteHold(ledger, context.process, request.lease()));
    const Id earlier = ledger.FindResult(hold.id, request.request_id());
    if (ledger.FindSegment(earlier) != nullptr) return earlier;
    RETURN_IF_ERROR(CheckDeviceExists(node_.policy(), hold.pool->device()));
    Backend& backend = node_.backend(hold.pool->device());
    const uint64_t bytes =
        memory != nullptr
            ? memory->bytes
            : RoundUp(request.size_bytes(), backend.info().granularity);
    ASSIGN_OR_RETURN(Change change, PlanCreateSegment(ledger, node_.policy(),
                                                      hold, request, bytes));
    if (request.validate_only()) return 0;
    if (memory != nullptr) {
      const Id id = change.put(0).id();
      const Id key = change.put(0).segment().descriptor_key();
      RETURN_IF_ERROR(node_.Commit(std::move(change), {{key, memory}}));
      return id;
    }
    const Ledger::Reservation reservation(ledger, hold.pool->tenant(),
                                          hold.pool->device(), bytes, 1);
    const auto obtain = [&]() -> absl::StatusOr<std::shared_ptr<const Held>> {
      if (deposit == nullptr) {
        ASSIGN_OR_RETURN(Held granted, backend.Allocate(bytes));
        return std::make_shared<const Held>(std::move(granted));
      }
      RETURN_IF_ERROR(
          backend.CheckAdoptable(deposit->descriptor.get(), deposit->bytes));
      return deposit;
    };
    ASSIGN_OR_RETURN(memory, Unlocked(context.lock, obtain));
  }
}

bool MemoryApi::AwaitDying(Node::Lock& lock, const std::string& device) {
  const Ledger& ledger = node_.ledger();
  std::vector<Id> dying;
  for (const auto& [id, process] : ledger.processes()) {
    const auto on_device = [&](Id lease) {
      return ledger.FindPool(ledger.lease(lease).pool())->device() == device;
    };
    // An heir may live on for hours.
    if (process.heirs.empty() &&
        std::ranges::any_of(process.leases, on_device) &&
        !clients_.DescribeDying(id).empty()) {
      dying.push_back(id);
    }
  }
  const absl::Time deadline = absl::Now() + absl::Seconds(10);
  for (const Id id : dying) {
    while (ledger.FindProcess(id) != nullptr) {
      if (!node_.Wait(lock, deadline)) return false;
    }
  }
  return !dying.empty();
}

absl::Status MemoryApi::Handle(Context& context,
                               const v1::DeleteSegmentRequest& request,
                               v1::DeleteSegmentResponse&) {
  ASSIGN_OR_RETURN(
      const Hold hold,
      FindWriteHold(node_.ledger(), context.process, request.lease()));
  ASSIGN_OR_RETURN(Change change, PlanDeleteSegment(hold, request.segment()));
  return node_.Commit(std::move(change));
}

absl::Status MemoryApi::Handle(Context& context,
                               const v1::CreateTensorsRequest& request,
                               v1::CreateTensorsResponse& response) {
  const Ledger& ledger = node_.ledger();
  RETURN_IF_ERROR(CheckRequestId(request.request_id()));
  ASSIGN_OR_RETURN(const Hold hold,
                   FindWriteHold(ledger, context.process, request.lease()));
  Id batch = ledger.FindResult(hold.id, request.request_id());
  if (!hold.pool->batches.contains(batch)) {
    ASSIGN_OR_RETURN(Change change, PlanCreateTensors(ledger, hold, request));
    batch = change.put(0).id();
    RETURN_IF_ERROR(node_.Commit(std::move(change)));
  }
  response.set_cursor(batch);
  return absl::OkStatus();
}

absl::Status MemoryApi::Handle(Context& context,
                               const v1::PublishPoolRequest& request,
                               v1::PublishPoolResponse&) {
  const Ledger& ledger = node_.ledger();
  ASSIGN_OR_RETURN(Hold hold,
                   FindHold(ledger, context.process, request.lease()));
  if (request.version() == hold.pool->resource().version()) {
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(hold, FindWriteHold(ledger, context.process, hold.id));
  ASSIGN_OR_RETURN(Change change, PlanPublish(ledger, hold, request));
  RETURN_IF_ERROR(node_.Commit(std::move(change)));
  node_.events().Add(LogLevel::kDebug, "POOL_PUBLISHED", hold.pool->name(),
                     absl::StrFormat("version %d", request.version()));
  return absl::OkStatus();
}

absl::Status MemoryApi::Handle(Context& context,
                               const v1::SuspendLeaseRequest& request,
                               v1::SuspendLeaseResponse& response) {
  ASSIGN_OR_RETURN(const absl::Time deadline,
                   ConsentDeadline(request.timeout()));
  ASSIGN_OR_RETURN(const Hold hold,
                   FindHold(node_.ledger(), context.process, request.lease()));
  if ((request.has_timeout() && hold.pool->tenant() != context.tenant) ||
      (request.discard() && !hold.lease->writer())) {
    return absl::PermissionDeniedError(
        "only a pool's own tenant may put it to sleep, and only its writer "
        "may discard it");
  }
  RETURN_IF_ERROR(node_.Commit(PlanLeaseAsleep(node_.ledger(), hold.id, true)));
  if (!request.has_timeout()) return absl::OkStatus();
  ASSIGN_OR_RETURN(
      *response.mutable_transfer(),
      sleeper_.Sleep(context.lock, hold.pool->id, request.discard(), deadline));
  return absl::OkStatus();
}

absl::Status MemoryApi::Handle(Context& context,
                               const v1::ResumeLeaseRequest& request,
                               v1::ResumeLeaseResponse& response) {
  const absl::Time deadline = absl::Now() + kLongestWait;
  while (true) {
    ASSIGN_OR_RETURN(const Hold hold, FindHold(node_.ledger(), context.process,
                                               request.lease()));
    const Id pool = hold.pool->id;
    if (hold.pool->awake() && !sleeper_.IsMoving(pool) &&
        (request.wake() || !sleeper_.IsRequested(pool))) {
      response.set_resumed(true);
      response.set_version(hold.pool->resource().version());
      return node_.Commit(PlanLeaseAsleep(node_.ledger(), hold.id, false));
    }
    if (request.wake()) {
      ASSIGN_OR_RETURN(*response.mutable_transfer(),
                       sleeper_.Wake(context.lock, pool));
    } else if ((request.heed_other_leases() && OwesConsent(context.process)) ||
               !node_.Wait(context.lock, deadline)) {
      return node_.CheckRunning();
    }
  }
}

bool MemoryApi::OwesConsent(Id process) {
  const Ledger& ledger = node_.ledger();
  return std::ranges::any_of(ledger.FindProcess(process)->leases, [&](Id id) {
    const ledger::Lease& lease = ledger.lease(id);
    return !lease.asleep() && sleeper_.IsRequested(lease.pool());
  });
}

v1::Contents MemoryApi::Read(const Hold& hold, Id cursor) {
  v1::Contents contents = ContentsOf(node_.ledger(), hold, cursor);
  if (hold.lease->asleep()) return contents;
  for (v1::Segment& segment : *contents.mutable_segments()) {
    AddFabricHandle(segment);
  }
  return contents;
}

void MemoryApi::AddFabricHandle(v1::Segment& segment) {
  const Id key = node_.ledger().segment(segment.id()).descriptor_key();
  segment.set_fabric_handle(node_.vault().held(key)->fabric_handle);
}

}  // namespace gpumemd
