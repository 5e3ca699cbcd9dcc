#include "daemon/node/stranded.h"

#include <optional>
#include <string_view>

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

absl::Status Refusal(Node& node, const PoolEntry& pool, std::string_view why,
                     std::string_view other_way) {
  return absl::FailedPreconditionError(absl::StrFormat(
      "%s, and %s. Mend that GPU and restart the daemon, or %s", why,
      MessageOf(CheckDeviceExists(node.policy(), pool.device())), other_way));
}

absl::Status NoHostCopy(Node& node, const PoolEntry& pool, uint64_t step) {
  return Refusal(
      node, pool,
      "the job keeps no host copies, so only this pool has its last steps",
      absl::StrFormat("go back to the job's snapshot: check that the file, of "
                      "step %d, still exists, and give the later steps up with "
                      "`gpumemctl delete %s`",
                      step, PoolId(pool.name())));
}

absl::Status NoSafeStep(Node& node, const PoolEntry& pool) {
  const PoolEntry* copies =
      node.ledger().FindPoolByName(pool.name() + "." + kCopiesPart);
  const std::string other_way =
      copies != nullptr && copies->resource().state() == v1::POOL_STATE_ASLEEP
          ? absl::StrFormat("show its safe step with `gpumemctl wake %s`",
                            PoolId(copies->name()))
          : absl::StrFormat("give its state up with `gpumemctl delete %s`",
                            PoolId(pool.name()));
  return Refusal(node, pool, "the job has no known safe step to go on from",
                 other_way);
}

}  // namespace

bool IsStranded(const Node& node, const PoolEntry& pool) {
  return pool.awake() && pool.leases.empty() &&
         !node.backends().contains(pool.device());
}

absl::Status ReplaceStranded(Node& node, Node::Lock& lock, Id id,
                             const std::string& device) {
  const Ledger& ledger = node.ledger();
  const std::optional<JobStatus> safe =
      ReadStatusOfRank(node, lock, *ledger.FindPool(id));
  const PoolEntry* pool = ledger.FindPool(id);
  if (pool == nullptr || !IsStranded(node, *pool)) return absl::OkStatus();
  const uint64_t step = safe ? safe->safe_step_plus_one - 1 : 0;
  if (!pool->segments.empty()) {
    if (!safe) return NoSafeStep(node, *pool);
    if (safe->has_host_copy == 0) return NoHostCopy(node, *pool, step);
  }
  const std::string message = absl::StrFormat(
      "%s is not served, so it starts empty on %s; %s", pool->device(), device,
      safe ? absl::StrFormat("its job's safe step is %d", step)
           : "it held nothing");
  RETURN_IF_ERROR(node.Commit(PlanStartOver(ledger, *pool, device)));
  node.events().Add(LogLevel::kWarning, "POOL_REPLACED",
                    ledger.FindPool(id)->name(), message);
  return absl::OkStatus();
}

}  // namespace gpumemd
