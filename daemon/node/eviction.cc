#include "daemon/node/eviction.h"

#include "absl/strings/str_format.h"
#include "daemon/ledger/names.h"
#include "daemon/ledger/pools.h"
#include "platform/errors.h"
#include "platform/local_device.h"
#include "platform/status_macros.h"
#include "platform/text.h"

namespace gpumemd {
namespace {

absl::Status Evict(Node& node, const PoolEntry* pool, const std::string& why) {
  // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): it is erased.
  const std::string name = pool->name();
  RETURN_IF_ERROR(node.Commit(PlanDeletePools(node.ledger(), {&pool, 1})));
  node.events().Add(LogLevel::kInfo, "POOL_EVICTED", name, why);
  return absl::OkStatus();
}

}  // namespace

bool EvictCache(Node& node, const Sleeper& sleeper, const absl::Status& failure,
                Need need) {
  // A limit on a count is no lack of memory.
  if (!absl::IsResourceExhausted(failure) ||
      DetailOf(failure).reason.ends_with("_LIMIT_REACHED")) {
    return false;
  }
  // The quota counts whole units, so it may be in the way only once rounded.
  const auto backend = node.backends().find(need.device);
  if (backend == node.backends().end()) return false;
  need.bytes = RoundUp(need.bytes, backend->second->info().granularity);
  const PoolEntry* pool =
      ChooseCacheToEvict(node.ledger(), node.policy(), need,
                         [&](Id id) { return sleeper.IsMoving(id); });
  return pool != nullptr &&
         Evict(node, pool,
               absl::StrFormat("it is an idle cache, and tenant %s needs %s",
                               need.tenant, FormatBytes(need.bytes)))
             .ok();
}

absl::Status DropSuspectCache(Node& node, const std::string& tenant,
                              const std::string& pool_id) {
  const PoolEntry* pool =
      node.ledger().FindPoolByName(PoolName(tenant, pool_id));
  if (pool == nullptr || !IsCache(*pool) ||
      pool->resource().suspect().empty()) {
    return absl::OkStatus();
  }
  return Evict(node, pool, "it is a cache, and suspect");
}

}  // namespace gpumemd
