#ifndef GPUMEMD_CLIENT_WORKER_COLLECTIVES_NOTICE_BOARDS_H_
#define GPUMEMD_CLIENT_WORKER_COLLECTIVES_NOTICE_BOARDS_H_

#include "absl/status/statusor.h"
#include "gpumemd/communicator.h"

namespace gpumemd {

// The board that the options name: a file in their directory, a pool of the
// daemon's, or the caller's own. Not for a rendezvous at a fixed address.
absl::StatusOr<NoticeBoard> OpenNoticeBoard(const CommunicatorOptions& options);

}  // namespace gpumemd

#endif  // GPUMEMD_CLIENT_WORKER_COLLECTIVES_NOTICE_BOARDS_H_
