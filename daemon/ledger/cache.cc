#include "daemon/ledger/cache.h"

#include <algorithm>
#include <vector>

#include "daemon/ledger/quota.h"
#include "daemon/ledger/sleep.h"
#include "proto/pool_labels.h"
#include "proto/times.h"

namespace gpumemd {

bool IsCache(const PoolEntry& pool) {
  return pool.resource().labels().contains(kCacheLabel);
}

const PoolEntry* ChooseCacheToEvict(const Ledger& ledger, const Policy& policy,
                                    const Need& need,
                                    absl::FunctionRef<bool(Id)> is_moving) {
  const uint64_t quota = QuotaOf(ledger, policy, need.tenant, need.device);
  uint64_t own = ledger.UsageOf(need.tenant).BytesOn(need.device) + need.bytes;
  uint64_t all = ledger.total().BytesOn(need.device) + need.bytes;
  const bool only_own = own > quota;
  std::vector<const PoolEntry*> idle;
  for (const auto& [id, pool] : ledger.pools()) {
    if (!IsCache(pool) || !pool.leases.empty() || pool.bytes == 0 ||
        LocationIn(pool, pool.resource().state()) != need.device ||
        is_moving(id)) {
      continue;
    }
    const bool is_own = pool.tenant() == need.tenant;
    all -= pool.bytes;
    if (is_own) own -= pool.bytes;
    if (is_own || !only_own) idle.push_back(&pool);
  }
  if (idle.empty() || own > quota || all > CapacityOf(policy, need.device)) {
    return nullptr;
  }
  return std::ranges::min(idle, {}, [](const PoolEntry* pool) {
    return FromProto(pool->resource().idle_time());
  });
}

}  // namespace gpumemd
