// Brings a dead job to a whole step, with none of its code and no communicator.

#ifndef GPUMEMD_CLIENT_WORKER_RESUME_REPAIR_H_
#define GPUMEMD_CLIENT_WORKER_RESUME_REPAIR_H_

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "client/worker/resume/manifest.h"
#include "client/worker/resume/record.h"
#include "client/worker/resume/transactor.h"
#include "gpumemd/pool.h"

namespace gpumemd {

struct RepairedRank {
  Manifest manifest;
  std::unique_ptr<Transactor> transactor;
  Record record;
  uint64_t step = 0;
};

// `pools` are those of all ranks, in order, leased for writing. It may be
// killed and repeated, and does not count as a death. What other ranks would
// have gathered stays stale: see SlicesOf.
absl::StatusOr<std::vector<RepairedRank>> RepairJob(
    std::span<const Pool> pools);

}  // namespace gpumemd

#endif  // GPUMEMD_CLIENT_WORKER_RESUME_REPAIR_H_
