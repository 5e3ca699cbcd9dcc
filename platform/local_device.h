#ifndef GPUMEMD_PLATFORM_LOCAL_DEVICE_H_
#define GPUMEMD_PLATFORM_LOCAL_DEVICE_H_

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "platform/unique_fd.h"

struct CUstream_st;

namespace gpumemd {

// The wire's name for the host back end. A GPU's is its UUID.
inline constexpr char kHostDevice[] = "host";

// `bytes` must lie well below 2^64.
constexpr uint64_t RoundUp(uint64_t bytes, uint64_t unit) {
  return (bytes + unit - 1) / unit * unit;
}

struct DeviceInfo {
  std::string id;
  std::string model;
  uint64_t total_bytes = 0;
  // Every segment's size is a multiple of this.
  uint64_t granularity = 0;
  bool supports_vmm = false;
  bool supports_multicast = false;
};

// A range of addresses, and the segment mapped there, if any.
class Region {
 public:
  virtual ~Region() = default;

  char* data() const { return data_; }
  uint64_t bytes() const { return bytes_; }

  // Each replaces what was mapped. They fail unless the segment has the
  // region's size. A GPU's peers get access too. The caller keeps `descriptor`.
  virtual absl::Status Map(int descriptor, bool read_only) = 0;
  virtual absl::Status MapFabric(std::string_view handle, bool read_only) = 0;
  // Takes the memory that LocalDevice::Allocate put in `other`, so that it
  // still counts as this process's own.
  virtual absl::Status MapFrom(Region& other) = 0;
  // Some of its addresses, which stay this region's: it must outlive the
  // result, and map nothing itself.
  virtual absl::StatusOr<std::unique_ptr<Region>> Part(uint64_t offset,
                                                       uint64_t bytes) = 0;
  // Lets go of the memory, and keeps the addresses.
  virtual void Unmap() = 0;
  virtual absl::Status MakeReadOnly() = 0;
  // A handle for other nodes, good while the memory stays mapped here.
  virtual absl::StatusOr<std::string> ExportFabric() = 0;

 protected:
  Region(void* data, uint64_t bytes)
      : data_(static_cast<char*>(data)), bytes_(bytes) {}

 private:
  char* data_;
  uint64_t bytes_;
};

// A point in a stream's work.
class StreamMark {
 public:
  virtual ~StreamMark() = default;
  virtual bool Reached() = 0;
  virtual void Await() = 0;
};

// The host or a GPU, as this process uses it. Thread-safe, never destroyed,
// and safe to call after CUDA has shut down. Only the calls that say so make a
// CUDA context.
class LocalDevice {
 public:
  struct Allocation {
    std::unique_ptr<Region> region;
    // Keeps the memory alive by itself.
    UniqueFd descriptor;
  };

  virtual const DeviceInfo& info() const = 0;

  virtual absl::StatusOr<std::unique_ptr<Region>> Reserve(uint64_t bytes) = 0;
  // At least `bytes` from ncclMemAlloc or memfd_create. Makes a context if
  // the process sees several GPUs.
  virtual absl::StatusOr<Allocation> Allocate(uint64_t bytes) = 0;
  // Waits for all work that this process has queued on the device.
  virtual absl::Status Synchronize() = 0;

  // These make a context. Zero and Copy return when done; either end of a
  // copy may be host memory. Pinned host memory stays so until the process
  // ends.
  virtual absl::Status Zero(void* data, uint64_t bytes) = 0;
  virtual absl::Status Copy(void* to, const void* from, uint64_t bytes) = 0;
  virtual absl::Status Pin(void* host_data, uint64_t bytes) = 0;
  virtual absl::StatusOr<std::unique_ptr<StreamMark>> Mark(
      CUstream_st* stream) = 0;

 protected:
  ~LocalDevice() = default;
};

LocalDevice& HostDevice();

// A memfd of zeros, sealed so that no holder can resize it under the others.
absl::StatusOr<UniqueFd> CreateHostMemory(uint64_t bytes);

// The GPUs that this process sees, by CUDA ordinal, or why there are none.
const absl::StatusOr<std::vector<LocalDevice*>>& VisibleGpus();

// Such as 13000 for a driver that supports CUDA 13.0; 0 without one.
int CudaDriverVersion();

}  // namespace gpumemd

#endif  // GPUMEMD_PLATFORM_LOCAL_DEVICE_H_
