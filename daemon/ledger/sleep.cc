#include "daemon/ledger/sleep.h"

#include <algorithm>

#include "daemon/ledger/pools.h"
#include "platform/local_device.h"
#include "proto/times.h"

namespace gpumemd {
namespace {

bool IsIdle(const PoolEntry& pool) {
  return pool.leases.empty() && pool.resource().has_idle_time();
}

}  // namespace

std::string LocationIn(const PoolEntry& pool, v1::PoolState state) {
  if (state == v1::POOL_STATE_AWAKE) return pool.device();
  return state == v1::POOL_STATE_ASLEEP ? kHostDevice : "";
}

Change PlanMove(const Ledger& ledger, const PoolEntry& pool,
                v1::PoolState state, absl::Time now) {
  Change change;
  v1::Pool& resource = EditPool(change, ledger, pool);
  resource.set_state(state);
  if (state == v1::POOL_STATE_AWAKE) {
    *resource.mutable_idle_time() = ToProto(now);
  } else if (state == v1::POOL_STATE_DISCARDED) {
    resource.set_version(0);
    resource.clear_suspect();
  }
  const std::string location = LocationIn(pool, state);
  for (const Id id : pool.segments) {
    if (ledger.segment(id).location() == location) continue;
    ledger::Segment& segment = *Put(change, ledger, id).mutable_segment();
    segment.set_location(location);
    segment.set_descriptor_key(location.empty() ? 0 : ledger.NewId());
  }
  return change;
}

Change PlanLeaseAsleep(const Ledger& ledger, Id lease, bool asleep) {
  Change change;
  Put(change, ledger, lease).mutable_lease()->set_asleep(asleep);
  return change;
}

Change PlanStartOver(const Ledger& ledger, const PoolEntry& pool,
                     const std::string& device) {
  Change change;
  v1::Pool& resource = EditPool(change, ledger, pool);
  resource.set_device(device);
  resource.set_version(0);
  resource.clear_suspect();
  change.mutable_erase()->Add(pool.batches.begin(), pool.batches.end());
  change.mutable_erase()->Add(pool.segments.begin(), pool.segments.end());
  return change;
}

Change PlanIdleClocks(const Ledger& ledger, const Policy& policy,
                      absl::Time now) {
  Change change;
  for (const auto& [id, pool] : ledger.pools()) {
    const bool served = policy.device_bytes.contains(pool.device());
    if (served == pool.resource().has_idle_time()) continue;
    v1::Pool& resource = EditPool(change, ledger, pool);
    if (served) {
      *resource.mutable_idle_time() = ToProto(now);
    } else {
      resource.clear_idle_time();
    }
  }
  return change;
}

IdleAction DecideIdle(const Ledger& ledger, const PoolEntry& pool,
                      absl::Duration idle_sleep, absl::Time now) {
  if (!IsIdle(pool)) return IdleAction::kNone;
  const v1::Pool& resource = pool.resource();
  const absl::Duration idle = now - FromProto(resource.idle_time());
  const absl::Duration ttl = FromProto(resource.ttl());
  const auto goes_along = [&](const PoolEntry* part) {
    return IsIdle(*part) && FromProto(part->resource().ttl()) <= ttl &&
           now - FromProto(part->resource().idle_time()) >= ttl;
  };
  if (resource.has_ttl() && idle >= ttl &&
      std::ranges::all_of(FindWholeJob(ledger, pool), goes_along)) {
    return IdleAction::kExpire;
  }
  return pool.awake() && pool.device() != kHostDevice && idle >= idle_sleep
             ? IdleAction::kSleep
             : IdleAction::kNone;
}

}  // namespace gpumemd
