#ifndef GPUMEMD_DAEMON_DEVICES_BACKEND_H_
#define GPUMEMD_DAEMON_DEVICES_BACKEND_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "platform/local_device.h"
#include "platform/unique_fd.h"

namespace gpumemd {

// A descriptor that the daemon holds: of a segment's memory, or of a process.
struct Held {
  UniqueFd descriptor;
  uint64_t bytes = 0;
  // Where there is a fabric handle, `exporter` keeps it valid.
  std::string fabric_handle;
  std::shared_ptr<void> exporter;
};

// The two ends of one segment's copy.
struct CopyJob {
  int device_memory = -1;
  int host_memory = -1;
  uint64_t bytes = 0;
};

// What a device turned out to offer.
struct Capabilities {
  int cuda_version = 0;
  int nccl_version = 0;
  // OK if fabric handles work; else why not.
  absl::Status fabric;
};

// An error that a GPU has reported.
struct GpuFault {
  std::string description;
  // Whether it can have changed any memory, and not just ended one program.
  bool damaging = false;
};
using FaultHandler = std::function<void(const GpuFault&)>;

// A device, as the daemon allocates on it. Thread-safe. Calls may be slow.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual const DeviceInfo& info() const = 0;
  // What a client must be able to open; empty if that is not known.
  virtual std::string device_file() const = 0;
  // Tries an allocation.
  virtual absl::StatusOr<Capabilities> Probe() = 0;

  // At least `bytes` that no tenant has had.
  virtual absl::StatusOr<Held> Allocate(uint64_t bytes) = 0;
  // That a client's descriptor is of exactly `bytes` on this device.
  virtual absl::Status CheckAdoptable(int descriptor, uint64_t bytes) = 0;
  // Returns the time that the copies themselves took.
  virtual absl::StatusOr<absl::Duration> Copy(std::span<const CopyJob> jobs,
                                              bool to_host) = 0;
  // Makes the copies in progress fail at once, and all later ones. Never waits.
  virtual void AbandonCopies() {}

  // Keeps segments of these sizes ready.
  virtual void SetSpares(std::vector<uint64_t> sizes) = 0;
  virtual uint64_t spare_bytes() const = 0;
  // While it is not in service, it holds no handle on the device and fails
  // every call. It starts that way.
  virtual void SetInService(bool in_service) = 0;

  // A GPU's number in nvidia-smi.
  virtual std::optional<int> index() const { return std::nullopt; }
  // Calls `handler`, on another thread, for each error while in service. The
  // last handler's calls have ended when this or SetInService(false) returns.
  virtual void OnFault(const FaultHandler& /*handler*/) {}
  // Why errors do not reach that handler, if they do not.
  virtual absl::Status fault_watch_status() const { return absl::OkStatus(); }
};

std::unique_ptr<Backend> NewHostBackend();
// Whether the descriptor is like those of CreateHostMemory, and open for
// writing. It cannot block, whatever the descriptor is.
bool IsHostMemory(int descriptor);

// What keeps GPUs from being served.
struct MissingGpus {
  // Why none is served, if none is.
  std::string reason;
  // Whether the machine has GPUs to serve, on which CUDA does not start.
  bool awaited = false;
  // "CAUSE; REMEDY" for each GPU that is left out.
  std::vector<std::string> unserved;
};

struct GpuSearch {
  std::vector<std::unique_ptr<Backend>> backends;
  MissingGpus missing;
};

// Asks a new child each time, which `stop` ends.
GpuSearch FindGpus(const std::stop_token& stop = {});

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_DEVICES_BACKEND_H_
