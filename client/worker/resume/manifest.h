// The stored description of a job, against which a successor is checked.

#ifndef GPUMEMD_CLIENT_WORKER_RESUME_MANIFEST_H_
#define GPUMEMD_CLIENT_WORKER_RESUME_MANIFEST_H_

#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "gpumemd/run.h"

namespace gpumemd {

// Names and values as netstrings ("5:hello,"). `spec` has passed CheckRunSpec.
std::string WriteManifest(const RunSpec& spec, int ranks);

// FAILED_PRECONDITION, naming the first difference, unless both say the same.
absl::Status CompareManifests(std::string_view stored, std::string_view given);

}  // namespace gpumemd

#endif  // GPUMEMD_CLIENT_WORKER_RESUME_MANIFEST_H_
