#ifndef GPUMEMD_DAEMON_LEDGER_LEASES_H_
#define GPUMEMD_DAEMON_LEDGER_LEASES_H_

#include <set>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "daemon/ledger/ledger.h"
#include "daemon/ledger/policy.h"
#include "gpumemd/v1/memory_service.pb.h"

// Decisions on who holds a pool.
namespace gpumemd {

struct Opening {
  enum class Outcome {
    kGranted,      // `lease` exists, once `change` is applied.
    kWriterHolds,  // `lease` is in the way.
    kUnpublished,  // No writer has come yet.
    kAsleep,       // The pool must be woken first.
    // The pool is to follow its job to another GPU: `change` names that one,
    // and applies once the pool is asleep.
    kElsewhere,
  };

  Outcome outcome = Outcome::kGranted;
  // 0 if there is none yet.
  Id pool = 0;
  Id lease = 0;
  Change change;
};

absl::StatusOr<Opening> PlanOpen(const Ledger& ledger, const Policy& policy,
                                 const ProcessEntry& caller,
                                 const v1::OpenPoolRequest& request,
                                 absl::Time now);

// A lease, and its pool.
struct Hold {
  Id id = 0;
  const ledger::Lease* lease = nullptr;
  const PoolEntry* pool = nullptr;
};

// The lease, if it is this process's.
absl::StatusOr<Hold> FindHold(const Ledger& ledger, Id process, Id lease);
// The same, if it allows writing now.
absl::StatusOr<Hold> FindWriteHold(const Ledger& ledger, Id process, Id lease);

// Ends the leases, with what they staged, their segments without tensors, and
// the pools that nothing else keeps.
Change PlanEndLeases(const Ledger& ledger, const std::set<Id>& leases,
                     absl::Time now);
// The same for all of a process's, and forgets it and its heirs.
Change PlanEndProcess(const Ledger& ledger, const ProcessEntry& process,
                      absl::Time now);

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_LEDGER_LEASES_H_
