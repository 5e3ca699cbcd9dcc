#include "daemon/node/sleeper.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "daemon/ledger/names.h"
#include "daemon/ledger/pools.h"
#include "daemon/ledger/quota.h"
#include "daemon/ledger/sleep.h"
#include "daemon/node/eviction.h"
#include "platform/errors.h"
#include "platform/status_macros.h"
#include "platform/text.h"
#include "proto/times.h"

namespace gpumemd {
namespace {

absl::Status PoolGone() {
  return absl::AbortedError("the pool was deleted meanwhile");
}

absl::Status NoConsent(const Ledger& ledger, const PoolEntry& pool,
                       const std::set<Id>& awake) {
  const std::string holders =
      absl::StrJoin(awake, ", ", [&](std::string* out, Id lease) {
        out->append(DescribeProcess(
            *ledger.FindProcess(ledger.lease(lease).process())->record));
      });
  return WithDetail(
      absl::DeadlineExceededError(absl::StrFormat(
          "pool %s stays awake, as %s did not reach a safe point in time; a "
          "holder consents by calling SafePoint or Sleep, or by ending, and "
          "only by the last two if it has the pool registered as symmetric",
          Quote(PoolId(pool.name())), holders.substr(0, 1024))),
      {"NO_CONSENT", {{"pool", pool.name()}}});
}

struct Source {
  Id segment = 0;
  uint64_t bytes = 0;
  // Null if it was discarded.
  std::shared_ptr<const Held> memory;
};

}  // namespace

absl::StatusOr<absl::Time> ConsentDeadline(
    const google::protobuf::Duration& timeout) {
  const absl::Duration asked = FromProto(timeout);
  if (asked < absl::ZeroDuration() || asked > absl::Hours(1)) {
    return absl::InvalidArgumentError("a timeout must lie between 0 and 1 h");
  }
  return absl::Now() +
         (asked == absl::ZeroDuration() ? absl::Seconds(30) : asked);
}

absl::StatusOr<v1::Transfer> Sleeper::Sleep(Node::Lock& lock, Id pool,
                                            bool discard, absl::Time deadline) {
  const auto request = requests_.insert(requests_.end(), {pool, discard});
  node_.Notify();
  absl::StatusOr<v1::Transfer> result = AwaitConsent(lock, *request, deadline);
  requests_.erase(request);
  node_.Notify();
  return result;
}

absl::StatusOr<v1::Transfer> Sleeper::Wake(Node::Lock& lock, Id pool) {
  while (IsMoving(pool)) {
    if (!node_.Wait(lock, absl::InfiniteFuture())) return node_.CheckRunning();
  }
  const PoolEntry* entry = node_.ledger().FindPool(pool);
  if (entry == nullptr) return PoolGone();
  if (entry->awake()) return v1::Transfer();
  const std::string context =
      "pool " + Quote(PoolId(entry->name())) + " stays asleep";
  absl::StatusOr<v1::Transfer> result = Move(lock, pool, v1::POOL_STATE_AWAKE);
  if (!result.ok()) return WithContext(result.status(), context);
  return result;
}

bool Sleeper::IsRequested(Id pool) const {
  return std::ranges::any_of(requests_, [&](const Request& request) {
    return request.pool == pool && !request.met;
  });
}

absl::StatusOr<v1::Transfer> Sleeper::AwaitConsent(Node::Lock& lock,
                                                   const Request& request,
                                                   absl::Time deadline) {
  const Ledger& ledger = node_.ledger();
  std::set<Id> asked;
  while (!request.met) {
    RETURN_IF_ERROR(node_.CheckRunning());
    const PoolEntry* pool = ledger.FindPool(request.pool);
    if (pool == nullptr) return PoolGone();
    if (IsMoving(pool->id)) {
      node_.Wait(lock, absl::InfiniteFuture());
      continue;
    }
    const v1::PoolState state = pool->resource().state();
    if (state == v1::POOL_STATE_DISCARDED ||
        (state == v1::POOL_STATE_ASLEEP && !request.discard)) {
      break;
    }
    std::set<Id> awake;
    for (const Id id : pool->leases) {
      if (ledger.lease(id).asleep()) continue;
      awake.insert(id);
      if (!asked.contains(id)) clients_.Nudge(ledger.lease(id).process());
    }
    if (awake.empty()) {
      return Move(
          lock, pool->id,
          request.discard ? v1::POOL_STATE_DISCARDED : v1::POOL_STATE_ASLEEP);
    }
    if (absl::Now() >= deadline) return NoConsent(ledger, *pool, awake);
    asked = std::move(awake);
    node_.Wait(lock, deadline);
  }
  return v1::Transfer();
}

absl::StatusOr<v1::Transfer> Sleeper::Move(Node::Lock& lock, Id pool_id,
                                           v1::PoolState state) {
  const absl::Time start = absl::Now();
  moving_.insert(pool_id);
  const absl::Cleanup done = [&] {
    moving_.erase(pool_id);
    node_.Notify();
  };
  const PoolEntry* pool = node_.ledger().FindPool(pool_id);
  const std::string location = LocationIn(*pool, state);
  v1::Transfer transfer;
  HeldMap copies;
  if (!location.empty() &&
      location != LocationIn(*pool, pool->resource().state())) {
    const Need need = {pool->tenant(), location, pool->bytes};
    absl::StatusOr<HeldMap> copied;
    do {
      transfer.Clear();
      copied = CopyTo(lock, *pool, location, transfer);
      pool = node_.ledger().FindPool(pool_id);
    } while (pool != nullptr && !copied.ok() &&
             EvictCache(node_, *this, copied.status(), need));
    ASSIGN_OR_RETURN(copies, std::move(copied));
    if (pool == nullptr) return PoolGone();
  }

  // A lease that ended meanwhile may have taken segments with it.
  Change change = PlanMove(node_.ledger(), *pool, state, absl::Now());
  HeldMap fresh;
  for (const ledger::Record& record : change.put()) {
    const Id key = record.segment().descriptor_key();
    if (key != 0) fresh[key] = copies.at(record.id());
  }
  RETURN_IF_ERROR(node_.Commit(std::move(change), fresh));

  const bool woke = state == v1::POOL_STATE_AWAKE;
  const bool discarded = state == v1::POOL_STATE_DISCARDED;
  for (Request& request : requests_) {
    if (request.pool == pool_id && !woke && (discarded || !request.discard)) {
      request.met = true;
    }
  }
  *transfer.mutable_total_duration() = ToProto(absl::Now() - start);
  node_.events().Add(
      LogLevel::kInfo,
      woke        ? "POOL_WOKE"
      : discarded ? "POOL_DISCARDED"
                  : "POOL_SLEPT",
      pool->name(),
      absl::StrFormat("copied %s", FormatBytes(transfer.size_bytes())));
  return transfer;
}

absl::StatusOr<HeldMap> Sleeper::CopyTo(Node::Lock& lock, const PoolEntry& pool,
                                        const std::string& location,
                                        v1::Transfer& transfer) {
  Ledger& ledger = node_.ledger();
  RETURN_IF_ERROR(CheckDeviceExists(node_.policy(), pool.device()));
  // Until the commit, a segment has a descriptor at each end.
  const uint64_t doubled = pool.resource().state() == v1::POOL_STATE_DISCARDED
                               ? 0
                               : pool.segments.size();
  node_.vault().FreeAbandoned();
  RETURN_IF_ERROR(CheckRoom(ledger, node_.policy(), pool.tenant(), location,
                            pool.bytes, 0));
  RETURN_IF_ERROR(WithContext(
      CheckNodeSegments(ledger, node_.policy(), doubled),
      absl::StrFormat("the move needs %d more segments for a while", doubled)));
  const Ledger::Reservation reservation(ledger, pool.tenant(), location,
                                        pool.bytes, doubled);
  std::vector<Source> sources;
  for (const Id id : pool.segments) {
    const ledger::Segment& segment = ledger.segment(id);
    const Id key = segment.descriptor_key();
    sources.push_back(
        {id, segment.bytes(), key == 0 ? nullptr : node_.vault().held(key)});
  }
  Backend& device = node_.backend(pool.device());
  Backend& target = node_.backend(location);
  const bool to_host = location == kHostDevice;
  return Unlocked(lock, [&]() -> absl::StatusOr<HeldMap> {
    HeldMap copies;
    std::vector<CopyJob> jobs;
    for (const Source& source : sources) {
      RETURN_IF_ERROR(node_.CheckRunning());
      ASSIGN_OR_RETURN(Held copy, target.Allocate(source.bytes));
      if (copy.bytes != source.bytes) {
        return absl::InternalError(
            "the daemon's NCCL rounds sizes otherwise than the one that made "
            "the pool; give both the same version");
      }
      if (source.memory != nullptr) {
        const int from = source.memory->descriptor.get();
        const int to = copy.descriptor.get();
        jobs.push_back({to_host ? from : to, to_host ? to : from, copy.bytes});
        transfer.set_size_bytes(transfer.size_bytes() + copy.bytes);
      }
      copies[source.segment] = std::make_shared<Held>(std::move(copy));
    }
    if (!jobs.empty()) {
      const absl::StatusOr<absl::Duration> took = device.Copy(jobs, to_host);
      // First, so that a client repeats its call to the next daemon.
      RETURN_IF_ERROR(node_.CheckRunning());
      RETURN_IF_ERROR(took.status());
      *transfer.mutable_copy_duration() = ToProto(*took);
    }
    return copies;
  });
}

}  // namespace gpumemd
