#ifndef GPUMEMD_CLIENT_SNAPSHOT_IDENTITY_H_
#define GPUMEMD_CLIENT_SNAPSHOT_IDENTITY_H_

#include <string>

#include "absl/status/status.h"

namespace gpumemd::snapshot {

// Gives up, for good, every right beyond those of "UID:GID:GROUP,...:CAPS",
// where CAPS is a hexadecimal set of capabilities. Call it before any thread
// starts.
absl::Status Become(const std::string& identity);

}  // namespace gpumemd::snapshot

#endif  // GPUMEMD_CLIENT_SNAPSHOT_IDENTITY_H_
