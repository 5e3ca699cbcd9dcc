#ifndef GPUMEMD_CLIENT_WORKER_REGISTRATION_AGREEMENT_H_
#define GPUMEMD_CLIENT_WORKER_REGISTRATION_AGREEMENT_H_

#include <string>

#include "absl/status/statusor.h"
#include "client/worker/collectives/collectives.h"

namespace gpumemd {

// What one rank brings to a step of registration.
struct Proposal {
  absl::Status status;
  // What it is about to do, in words that follow "rank N ".
  std::string plan;
  // Why its memory cannot be registered, if it cannot.
  std::string obstacle;
};

// Collective, with the same result on every rank: the first failure; else
// FAILED_PRECONDITION if the plans differ; else the first obstacle, or nothing.
absl::StatusOr<std::string> Agree(Collectives& group, const Proposal& own);

// Takes the place of Agree on a rank that has failed before it had a plan.
// Returns whether every rank has.
bool ShareFailure(Collectives& group, const absl::Status& failure);

}  // namespace gpumemd

#endif  // GPUMEMD_CLIENT_WORKER_REGISTRATION_AGREEMENT_H_
