// Lets a writer go on through an outage of the daemon, and undo its effects.
//
// The writer of a pool *in custody* keeps the descriptors of the pool's memory.
// If the daemon loses the pool, the writer can give that same memory to the
// next one, so nothing moves and nothing is copied. While no daemon has the
// lease, the pool grows by memory that the process allocates itself.

#ifndef GPUMEMD_CLIENT_MEMORY_CUSTODY_H_
#define GPUMEMD_CLIENT_MEMORY_CUSTODY_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "gpumemd/client.h"
#include "gpumemd/pool.h"

namespace gpumemd {

// Whether a call on a lease failed because no daemon answers, or because the
// daemon does not know the lease.
inline bool IsOutage(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsNotFound(status);
}

// Custody lasts as long as the lease. The pool also gets these labels, and this
// time-to-live unless it is infinite.
absl::Status TakeCustody(Pool& pool,
                         const std::map<std::string, std::string>& labels,
                         absl::Duration ttl);

// For any writer: gives the pool these labels too. Only later leases see them.
absl::Status AddLabels(Pool& pool,
                       const std::map<std::string, std::string>& labels);

// An empty pool in custody, made without a daemon. Its standing is kLost.
absl::StatusOr<Pool> MakeLostPool(Client& client, const std::string& name,
                                  Device device, const PoolOptions& options);

// Whether the pool has memory or tensors that the daemon is known to lack.
// Makes no call.
bool IsAheadOfDaemon(const Pool& pool);

enum class Standing {
  kKept,
  kDeleted,  // The lease lasts, and the pool has no name.
  kLost,     // The daemon does not know the lease.
};

// Asks the daemon, and gives it two seconds to answer.
absl::StatusOr<Standing> AskStanding(Pool& pool);

// Gets the pool's name back. A lost pool is then empty until HandBack.
//
//   ALREADY_EXISTS  Another pool has the name, and has not been touched.
absl::Status Reclaim(Client& client, Pool& pool, Standing standing);

// Gives the daemon whatever it lacks of the pool, within the tenant's quota.
absl::Status HandBack(Pool& pool);

// A number that rises when a new daemon answers or a pool is deleted, among
// other news. Empty while no daemon is connected, in which case another thread
// tries to connect. It never waits.
std::optional<uint64_t> PollDaemon(Client& client);

// Tries to connect at once, and returns whether a daemon answers.
bool ReachDaemon(Client& client);

enum class Keeper {
  kRunning,
  kGone,
  kUnknown,  // It is another user's, or systemd holds the pools.
};

// Finds out whether the pools are still held while no daemon answers.
Keeper FindKeeper(Client& client);

}  // namespace gpumemd

#endif  // GPUMEMD_CLIENT_MEMORY_CUSTODY_H_
