// The stored description of one rank of a job.

#ifndef GPUMEMD_CLIENT_WORKER_RESUME_MANIFEST_H_
#define GPUMEMD_CLIENT_WORKER_RESUME_MANIFEST_H_

#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "gpumemd/run.h"

namespace gpumemd {

struct Manifest {
  RunSpec spec;  // Has passed CheckRunSpec. Trained::masked is not stored.
  int rank = 0;
  int ranks = 1;
};

// As JSON.
std::string WriteManifest(const Manifest& manifest);
// DATA_LOSS unless it is whole and valid.
absl::StatusOr<Manifest> ParseManifest(std::string_view text);

// FAILED_PRECONDITION, naming the first difference, unless both say the same.
absl::Status CompareManifests(const Manifest& stored, const Manifest& given);

}  // namespace gpumemd

#endif  // GPUMEMD_CLIENT_WORKER_RESUME_MANIFEST_H_
