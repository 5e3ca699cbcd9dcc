#include "daemon/node/stranded.h"

#include <optional>

#include "absl/strings/str_format.h"
#include "daemon/ledger/names.h"
#include "daemon/ledger/quota.h"
#include "daemon/ledger/sleep.h"
#include "daemon/node/job_progress.h"
#include "platform/errors.h"
#include "platform/status_macros.h"
#include "proto/job_status.h"

namespace gpumemd {
namespace {

absl::Status NoSafeStep(Node& node, const PoolEntry& pool) {
  const PoolEntry* copies =
      node.ledger().FindPoolByName(pool.name() + "." + kCopiesPart);
  const std::string other_way =
      copies != nullptr && copies->resource().state() == v1::POOL_STATE_ASLEEP
          ? absl::StrFormat("show its safe step with `gpumemctl wake %s`",
                            PoolId(copies->name()))
          : absl::StrFormat("give its state up with `gpumemctl delete %s`",
                            PoolId(pool.name()));
  return absl::FailedPreconditionError(absl::StrFormat(
      "the job has no known safe step to go on from, and %s. Mend that GPU and "
      "restart the daemon, or %s",
      MessageOf(CheckDeviceExists(node.policy(), pool.device())), other_way));
}

}  // namespace

bool IsStranded(const Node& node, const PoolEntry& pool) {
  return pool.awake() && pool.leases.empty() &&
         !node.backends().contains(pool.device());
}

absl::Status ReplaceStranded(Node& node, Node::Lock& lock, Id id,
                             const std::string& device) {
  const Ledger& ledger = node.ledger();
  const std::optional<v1::SafeStep> safe =
      ReadSafeStepOfRank(node, lock, *ledger.FindPool(id));
  const PoolEntry* pool = ledger.FindPool(id);
  if (pool == nullptr || !IsStranded(node, *pool)) return absl::OkStatus();
  if (!safe && !pool->segments.empty()) return NoSafeStep(node, *pool);
  const std::string message = absl::StrFormat(
      "%s is not served, so it starts empty on %s; %s", pool->device(), device,
      safe ? absl::StrFormat("its job's safe step is %d", safe->step())
           : "it held nothing");
  RETURN_IF_ERROR(node.Commit(PlanStartOver(ledger, *pool, device)));
  node.events().Add(LogLevel::kWarning, "POOL_REPLACED",
                    ledger.FindPool(id)->name(), message);
  return absl::OkStatus();
}

}  // namespace gpumemd
