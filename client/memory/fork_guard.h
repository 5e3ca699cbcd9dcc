#ifndef GPUMEMD_CLIENT_MEMORY_FORK_GUARD_H_
#define GPUMEMD_CLIENT_MEMORY_FORK_GUARD_H_

#include <cstdint>
#include <vector>

#include "platform/unique_fd.h"

// A forked child that holds the GPU driver's descriptors keeps its dead
// parent's kernels running. So from the time this library is loaded, each child
// gets /dev/null in place of those, of our sockets and of our segments.
namespace gpumemd {

// Rises in each child. What was made under another value is the parent's.
uint64_t ForkGeneration();

// Whether exit has begun. It ends the leases, so nothing needs tearing down,
// and what that would call may be gone.
bool IsExiting();

// While this lives, forked children do not get the socket.
class ForkExclusion {
 public:
  explicit ForkExclusion(int socket);
  ForkExclusion(const ForkExclusion&) = delete;
  ~ForkExclusion();

 private:
  int slot_ = -1;
};

// Pidfds of the descendants that hold this process's descriptors of the driver,
// having been forked before this library was loaded.
std::vector<UniqueFd> FindHeirs();

}  // namespace gpumemd

#endif  // GPUMEMD_CLIENT_MEMORY_FORK_GUARD_H_
