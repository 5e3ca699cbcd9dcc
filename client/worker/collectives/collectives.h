#ifndef GPUMEMD_CLIENT_WORKER_COLLECTIVES_COLLECTIVES_H_
#define GPUMEMD_CLIENT_WORKER_COLLECTIVES_COLLECTIVES_H_

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "gpumemd/communicator.h"

namespace gpumemd {

// One library's collectives. Communicator has the contracts, and has checked
// the arguments.
class Collectives {
 public:
  virtual ~Collectives() = default;

  virtual std::string Name() const = 0;
  virtual absl::Status Register(const Tensor& tensor) = 0;
  virtual absl::Status AllReduce(void* data, uint64_t count, DType dtype,
                                 Stream stream) = 0;
  virtual absl::Status Synchronize(Stream stream) = 0;
};

absl::StatusOr<std::unique_ptr<Collectives>> JoinGloo(
    const CommunicatorOptions& options);
absl::StatusOr<std::unique_ptr<Collectives>> JoinNccl(
    int ordinal, const CommunicatorOptions& options);

}  // namespace gpumemd

#endif  // GPUMEMD_CLIENT_WORKER_COLLECTIVES_COLLECTIVES_H_
