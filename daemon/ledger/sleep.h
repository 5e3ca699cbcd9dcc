#ifndef GPUMEMD_DAEMON_LEDGER_SLEEP_H_
#define GPUMEMD_DAEMON_LEDGER_SLEEP_H_

#include <string>

#include "absl/time/time.h"
#include "daemon/ledger/ledger.h"
#include "daemon/ledger/policy.h"

// Decisions on sleep.
namespace gpumemd {

// The device that holds the pool's contents in `state`; empty if none does.
std::string LocationIn(const PoolEntry& pool, v1::PoolState state);

// Puts the pool into `state`. Each segment that moves gets a new
// descriptor_key. Every lease must be asleep.
Change PlanMove(const Ledger& ledger, const PoolEntry& pool,
                v1::PoolState state, absl::Time now);

Change PlanLeaseAsleep(const Ledger& ledger, Id lease, bool asleep);

// Empties a pool that has no lease, and puts it on `device`. Its settings stay.
Change PlanStartOver(const Ledger& ledger, const PoolEntry& pool,
                     const std::string& device);

// A pool is not idle while its GPU is not served, since nobody can open it
// there. This clears the idle_time of such pools, and sets it to `now` once
// their GPU is back. Being in the ledger, the pause outlives a restart.
Change PlanIdleClocks(const Ledger& ledger, const Policy& policy,
                      absl::Time now);

enum class IdleAction { kNone, kSleep, kExpire };
// A job's pools expire together, once the longest time-to-live among them has
// passed since any of them had a lease. One without an idle_time keeps them
// all.
IdleAction DecideIdle(const Ledger& ledger, const PoolEntry& pool,
                      absl::Duration idle_sleep, absl::Time now);

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_LEDGER_SLEEP_H_
