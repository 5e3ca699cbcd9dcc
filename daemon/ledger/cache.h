#ifndef GPUMEMD_DAEMON_LEDGER_CACHE_H_
#define GPUMEMD_DAEMON_LEDGER_CACHE_H_

#include <cstdint>
#include <string>

#include "absl/functional/function_ref.h"
#include "daemon/ledger/ledger.h"
#include "daemon/ledger/policy.h"

// Decisions on the pools that are a cache, and so give way to others.
namespace gpumemd {

// Memory that could not be had.
struct Need {
  std::string tenant;
  std::string device;
  uint64_t bytes = 0;
};

bool IsCache(const PoolEntry& pool);

// Of the caches that have memory on the device and no lease, the one that has
// been idle longest. It is the tenant's own if the tenant's quota is in the
// way. Null if even deleting them all would not make room.
const PoolEntry* ChooseCacheToEvict(const Ledger& ledger, const Policy& policy,
                                    const Need& need,
                                    absl::FunctionRef<bool(Id)> is_moving);

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_LEDGER_CACHE_H_
