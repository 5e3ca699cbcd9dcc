#ifndef GPUMEMD_CLIENT_WORKER_GRADIENTS_SIDE_STREAM_H_
#define GPUMEMD_CLIENT_WORKER_GRADIENTS_SIDE_STREAM_H_

#include <cstddef>
#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "gpumemd/device.h"

namespace gpumemd {

// A stream of high priority, on which collectives overlap with the caller's
// work. This base is the host's, where there is nothing to order. No call waits
// on the host. Not thread-safe.
class SideStream {
 public:
  static absl::StatusOr<std::unique_ptr<SideStream>> Create(Device device);

  virtual ~SideStream() = default;

  virtual Stream get() const { return nullptr; }
  // What is queued here from now on waits for what `other` has queued so far.
  virtual absl::Status Follow(Stream /*other*/) { return absl::OkStatus(); }
  // The reverse: `other` waits for all that is queued here so far.
  virtual absl::Status Join(Stream /*other*/) { return absl::OkStatus(); }
  // Sets mark number `mark` after what is queued here so far.
  virtual absl::Status Mark(size_t /*mark*/) { return absl::OkStatus(); }
  // `other` waits for that mark, if it has been set.
  virtual absl::Status Await(size_t /*mark*/, Stream /*other*/) {
    return absl::OkStatus();
  }
};

absl::StatusOr<std::unique_ptr<SideStream>> MakeCudaSideStream(int ordinal);

}  // namespace gpumemd

#endif  // GPUMEMD_CLIENT_WORKER_GRADIENTS_SIDE_STREAM_H_
