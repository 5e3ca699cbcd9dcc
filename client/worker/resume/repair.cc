#include "client/worker/resume/repair.h"

#include <utility>

#include "client/worker/resume/job_pool.h"
#include "client/worker/resume/ranks.h"
#include "platform/status_macros.h"

namespace gpumemd {
namespace {

absl::StatusOr<RepairedRank> Repair(Pool pool, Backend& backend,
                                    const Control& found, uint64_t sequence) {
  RepairedRank rank = {.step = found.first_step + sequence - 1};
  ASSIGN_OR_RETURN(rank.manifest, ReadManifest(pool, backend, nullptr));
  const RunSpec& spec = rank.manifest.spec;
  ASSIGN_OR_RETURN(RunLayout layout, MapRun(pool, spec));
  ASSIGN_OR_RETURN(const WriterClaim claim, ClaimWriter(layout.control));
  ASSIGN_OR_RETURN(rank.record,
                   ReadRecord(backend, spec, sequence,
                              layout.records[sequence % 2], nullptr));
  ASSIGN_OR_RETURN(auto backends, Transactor::Backends::Create(
                                      pool.device(), spec.optimizers.size()));
  ASSIGN_OR_RETURN(rank.transactor,
                   Transactor::Create(std::move(pool), std::move(layout),
                                      std::move(backends), nullptr));
  RETURN_IF_ERROR(rank.transactor->Recover(found, rank.record, nullptr));
  RETURN_IF_ERROR(rank.transactor->Synchronize(nullptr));
  return rank;
}

}  // namespace

absl::StatusOr<std::vector<RepairedRank>> RepairJob(
    std::span<const Pool> pools) {
  if (pools.empty()) return absl::InvalidArgumentError("a job has a pool");
  std::vector<std::unique_ptr<Backend>> backends;
  std::vector<Control> controls;
  for (Pool pool : pools) {
    ASSIGN_OR_RETURN(backends.emplace_back(), Backend::Create(pool.device()));
    ASSIGN_OR_RETURN(controls.emplace_back(),
                     ReadControl(pool, *backends.back(), nullptr));
  }
  ASSIGN_OR_RETURN(const uint64_t sequence, CommitToRecover(controls));
  if (sequence == 0) {
    return absl::FailedPreconditionError("it has never committed a step");
  }
  std::vector<RepairedRank> ranks(pools.size());
  for (size_t i = 0; i < pools.size(); ++i) {
    ASSIGN_OR_RETURN(ranks[i],
                     Repair(pools[i], *backends[i], controls[i], sequence));
  }
  return ranks;
}

}  // namespace gpumemd
