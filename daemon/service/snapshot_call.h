#ifndef GPUMEMD_DAEMON_SERVICE_SNAPSHOT_CALL_H_
#define GPUMEMD_DAEMON_SERVICE_SNAPSHOT_CALL_H_

#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "daemon/node/admin_api.h"

namespace gpumemd {

// AdminService.SnapshotPool, for the caller that gRPC names `peer`. The daemon
// never opens the path: gpumemd-snapshot does, once it has become the caller.
// `send` returns whether the caller is still there; given null, only that.
absl::Status CallSnapshot(
    AdminApi& api, const std::string& peer,
    const v1::SnapshotPoolRequest& request,
    absl::FunctionRef<bool(const v1::SnapshotPoolResponse*)> send);

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_SERVICE_SNAPSHOT_CALL_H_
