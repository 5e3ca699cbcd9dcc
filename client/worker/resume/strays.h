#ifndef GPUMEMD_CLIENT_WORKER_RESUME_STRAYS_H_
#define GPUMEMD_CLIENT_WORKER_RESUME_STRAYS_H_

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/memory/listing.h"
#include "client/worker/backend/backend.h"
#include "client/worker/resume/ranks.h"
#include "gpumemd/client.h"

namespace gpumemd {

// A job's pools on this rank's node that none of its ranks holds: those of
// ranks that have moved to another node, or that the job no longer has. Every
// call is collective, and fails on all ranks or on none.
class Strays {
 public:
  // Each rank must hold its own pool.
  static absl::StatusOr<Strays> Find(Client client, const std::string& job,
                                     const Ranks& ranks);

  // DATA_LOSS if one on any node may hold a step. It looks into those on
  // `device`, and one that no rank can look into counts.
  absl::Status RequireBlank(Device device, Backend& backend, Stream stream);

  // Leaves those that have a writer, or whose GPU no rank may open.
  absl::Status Delete();

 private:
  Strays(Client client, const Ranks& ranks, std::vector<ListedPool> pools);

  bool IsBlank(const ListedPool& pool, Device device, Backend& backend,
               Stream stream);

  Client client_;
  const Ranks* ranks_;
  std::vector<ListedPool> pools_;
};

}  // namespace gpumemd

#endif  // GPUMEMD_CLIENT_WORKER_RESUME_STRAYS_H_
