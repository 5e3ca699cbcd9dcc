#ifndef GPUMEMD_COMMUNICATOR_H_
#define GPUMEMD_COMMUNICATOR_H_

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "gpumemd/device.h"
#include "gpumemd/tensor.h"

namespace gpumemd {

class Collectives;

struct CommunicatorOptions {
  int rank = 0;
  int size = 1;
  // Where the ranks meet: a directory that all of them can write, and that no
  // earlier group has used. Not needed for a group of one.
  std::string rendezvous_directory;
  // The address of this node at which peers reach it, for host memory. NCCL
  // picks its own (NCCL_SOCKET_IFNAME).
  std::string address = "127.0.0.1";
  // How long any wait for a peer may take.
  absl::Duration timeout = absl::Minutes(10);
};

// A group of processes: NCCL on a GPU, Gloo on the host. All ranks must make
// the same calls in the same order. Not thread-safe. After UNAVAILABLE or
// DEADLINE_EXCEEDED the group is broken, and a new one must be formed.
class Communicator {
 public:
  // Blocks until all ranks have joined.
  static absl::StatusOr<Communicator> Create(
      Device device, const CommunicatorOptions& options);

  Communicator(Communicator&&) noexcept;
  Communicator& operator=(Communicator&&) noexcept;
  ~Communicator();

  int rank() const { return rank_; }
  int size() const { return size_; }
  Device device() const { return device_; }
  // The library in use, such as "NCCL 2.28.9" or "Gloo".
  std::string backend() const;

  // Lets NCCL move the tensor without staging copies where the hardware allows,
  // and keeps it mapped for as long as the communicator lives. Gloo needs no
  // registration. Registering a tensor twice does no harm. It is registered
  // anew when its pool wakes.
  //
  //   FAILED_PRECONDITION  It is imported GPU memory, for which NCCL would
  //                        report success and do nothing.
  absl::Status Register(const Tensor& tensor);

  // Replaces `data` with its sum over all ranks. Takes float16, bfloat16,
  // float32, float64, int32 and int64.
  absl::Status AllReduce(void* data, uint64_t count, DType dtype,
                         Stream stream = nullptr);

  // Waits for the work on `stream`. Use it in place of cudaStreamSynchronize,
  // which waits for ever if a peer has died.
  absl::Status Synchronize(Stream stream = nullptr);

 private:
  Communicator(Device device, const CommunicatorOptions& options,
               std::unique_ptr<Collectives> collectives);

  Device device_;
  int rank_;
  int size_;
  std::unique_ptr<Collectives> collectives_;
};

}  // namespace gpumemd

#endif  // GPUMEMD_COMMUNICATOR_H_
