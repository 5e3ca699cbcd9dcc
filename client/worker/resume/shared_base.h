// A job's shared weights, which lie in another pool. The job keeps only their
// digests, so whoever needs their bytes must find and check them.

#ifndef GPUMEMD_CLIENT_WORKER_RESUME_SHARED_BASE_H_
#define GPUMEMD_CLIENT_WORKER_RESUME_SHARED_BASE_H_

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/worker/checkpoint/reader.h"
#include "client/worker/resume/confirmer.h"
#include "client/worker/resume/live_copy.h"
#include "client/worker/state/digester.h"
#include "gpumemd/client.h"

namespace gpumemd::resume {

// Those that `previous` has are kept, so their pool may have been deleted
// since. `previous` may be null.
absl::StatusOr<SharedHomes> MapShared(Client& client, Device device,
                                      const state::Table& table,
                                      const Placement* previous);
SharedHomes SharedHomesOf(const Placement& placement);
// That the program uses the very memory that the run has mapped. `data` is each
// tensor's StateTensor::data.
absl::Status CheckSharedAddresses(const state::Table& table,
                                  const SharedHomes& homes,
                                  std::span<void* const> data);

// The placement of `found`, with the homes that a successor's table gives its
// shared blocks. FAILED_PRECONDITION unless they have the commit's digests.
absl::StatusOr<std::shared_ptr<const Placement>> JoinShared(
    const LiveCommit& found, const state::Table& table,
    const SharedHomes& shared, state::Digester& digester, Stream stream);

// FAILED_PRECONDITION unless the file has the bytes of each piece that lies at
// one of these homes.
absl::Status CompareShared(const snapshot::Reader& reader,
                           std::span<const snapshot::Piece> pieces,
                           const SharedHomes& shared,
                           const snapshot::Progress& progress);

// For a reader outside the job: adds the `wanted` shared blocks to `slot`, in
// memory that it then owns, and checks their digests.
absl::Status FetchShared(Client& client, const std::string& owner,
                         const std::vector<bool>& wanted,
                         checkpoint::Slot& slot);

}  // namespace gpumemd::resume

#endif  // GPUMEMD_CLIENT_WORKER_RESUME_SHARED_BASE_H_
