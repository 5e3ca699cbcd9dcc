#ifndef GPUMEMD_REGISTRATION_H_
#define GPUMEMD_REGISTRATION_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "gpumemd/communicator.h"
#include "gpumemd/pool.h"

namespace gpumemd {

struct RegistrationOptions {
  // Windows in place of plain buffers, which lets NCCL run its symmetric
  // kernels. Every call that maps a segment of the pool, such as an allocation
  // that misses the cache or a wake, is then collective, and so is a sleep. A
  // collective's buffers must lie at the same place in the pool on every rank.
  bool symmetric = false;
  // A group of the same ranks on which they compare their segments, for a
  // communicator that must not be called from inside an allocation. A rank
  // that gives one of other ranks fails alone, as it cannot reach its peers.
  std::optional<Communicator> agreement;
};

// How NCCL moved a buffer, worst first. The values are those of the C ABI.
enum class BufferPath : int32_t {
  kUnused,   // No collective has moved it since it was registered.
  kUnknown,  // NCCL's log does not say.
  kStaged,   // Copied through NCCL's own buffers.
  kNetwork,  // Read and written by the network card.
  kPeer,     // Read or written by other GPUs.
  kNvls,     // Reduced or broadcast by the NVSwitch.
  kSymmetric,
};

// One segment, under one communicator.
struct BufferReport {
  enum class Kind : int32_t { kUnregistered, kPlain, kWindow };

  std::string pool;
  void* data = nullptr;
  uint64_t bytes = 0;
  Kind kind = Kind::kUnregistered;
  // The best that a collective on it was seen to take.
  BufferPath path = BufferPath::kUnused;
  uint64_t calls = 0;
  uint64_t calls_on_path = 0;
  // Why not all calls took the best path; empty if they did.
  std::string reason;
};

// Keeps a pool's present and future segments registered with a communicator, in
// order of creation. Each is deregistered before it is unmapped, and registered
// again when the pool wakes; a failure then is that of the pool's call. Where
// a rank's GPU has NVLS, a sleep is collective for plain buffers too.
//
// Copies share it. It keeps the lease alive but not the communicator, and ends
// with its last copy or when the communicator closes. Thread-safe.
class Registration {
 public:
  class Impl;
  explicit Registration(std::shared_ptr<Impl> impl);

  // Collective. First rehomes the pool, so no thread may use it meanwhile. If
  // readers prevent that on any rank, the present segments stay unregistered on
  // all, and the report says so. Repeating the call shares the registration,
  // and tries those segments again. On the host the ranks agree likewise, and
  // there is nothing to register.
  //
  // It fails on all ranks or on none:
  //   FAILED_PRECONDITION  The ranks differ in `symmetric` or, for windows, in
  //                        their segments; or a pool is asleep, read-only, on
  //                        another device, or registered the other way.
  //   DEADLINE_EXCEEDED    A rank did not make the call.
  static absl::StatusOr<Registration> Create(
      const Pool& pool, const Communicator& communicator,
      const RegistrationOptions& options = {});

  // Of every registration in this process.
  static std::vector<BufferReport> ReportAll();
  std::vector<BufferReport> Report() const;

  // Drops this copy, as the destructor does. The last waits for the device and
  // deregisters, and returns the first failure to deregister, then or earlier.
  absl::Status End();

 private:
  std::shared_ptr<Impl> impl_;
};

}  // namespace gpumemd

#endif  // GPUMEMD_REGISTRATION_H_
