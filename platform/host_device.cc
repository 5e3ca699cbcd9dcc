#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <cstring>

#include "platform/errors.h"
#include "platform/local_device.h"
#include "platform/status_macros.h"
#include "platform/text.h"

namespace gpumemd {
namespace {

void* MapNothing(void* address, uint64_t bytes, int flags) {
  return mmap(address, bytes, PROT_NONE,
              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | flags, -1, 0);
}

absl::Status OnlyForGpus() {
  return absl::UnimplementedError("host memory is shared by descriptor only");
}

class HostRegion final : public Region {
 public:
  HostRegion(void* data, uint64_t bytes) : Region(data, bytes) {}
  ~HostRegion() override { munmap(data(), bytes()); }

  absl::Status Map(int descriptor, bool read_only) override {
    struct stat file{};
    if (fstat(descriptor, &file) != 0) return ErrnoError("examine a segment");
    if (static_cast<uint64_t>(file.st_size) != bytes()) {
      return absl::InvalidArgumentError("the segment has another size");
    }
    if (mmap(data(), bytes(), read_only ? PROT_READ : PROT_READ | PROT_WRITE,
             MAP_SHARED | MAP_FIXED, descriptor, 0) == MAP_FAILED) {
      return ErrnoError("map " + FormatBytes(bytes()) + " of host memory");
    }
    return absl::OkStatus();
  }
  absl::Status MapFabric(std::string_view, bool) override {
    return OnlyForGpus();
  }
  absl::Status MapFrom(Region&) override { return OnlyForGpus(); }
  absl::StatusOr<std::unique_ptr<Region>> Part(uint64_t, uint64_t) override {
    return OnlyForGpus();
  }
  void Unmap() override { MapNothing(data(), bytes(), MAP_FIXED); }
  absl::Status MakeReadOnly() override {
    return mprotect(data(), bytes(), PROT_READ) == 0
               ? absl::OkStatus()
               : ErrnoError("protect a segment");
  }
  absl::StatusOr<std::string> ExportFabric() override { return OnlyForGpus(); }
};

class PassedMark final : public StreamMark {
 public:
  bool Reached() override { return true; }
  void Await() override {}
};

class Host final : public LocalDevice {
 public:
  const DeviceInfo& info() const override { return info_; }

  absl::StatusOr<std::unique_ptr<Region>> Reserve(uint64_t bytes) override {
    void* data = MapNothing(nullptr, bytes, 0);
    if (data == MAP_FAILED) {
      return ErrnoError("reserve " + FormatBytes(bytes) + " of addresses");
    }
    return std::make_unique<HostRegion>(data, bytes);
  }
  absl::StatusOr<Allocation> Allocate(uint64_t bytes) override {
    bytes = RoundUp(bytes, info_.granularity);
    Allocation allocation;
    ASSIGN_OR_RETURN(allocation.descriptor, CreateHostMemory(bytes));
    ASSIGN_OR_RETURN(allocation.region, Reserve(bytes));
    RETURN_IF_ERROR(allocation.region->Map(allocation.descriptor.get(), false));
    return allocation;
  }
  absl::Status Synchronize() override { return absl::OkStatus(); }
  absl::Status Zero(void* data, uint64_t bytes) override {
    std::memset(data, 0, bytes);
    return absl::OkStatus();
  }
  absl::Status Copy(void* to, const void* from, uint64_t bytes) override {
    std::memcpy(to, from, bytes);
    return absl::OkStatus();
  }
  absl::Status Pin(void*, uint64_t) override { return absl::OkStatus(); }
  absl::StatusOr<std::unique_ptr<StreamMark>> Mark(CUstream_st*) override {
    return std::make_unique<PassedMark>();
  }

 private:
  const DeviceInfo info_{
      .id = kHostDevice,
      .model = "host memory",
      .total_bytes = static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES)) *
                     static_cast<uint64_t>(sysconf(_SC_PAGESIZE)),
      // As on a GPU, so that quotas mean the same on both.
      .granularity = uint64_t{2} << 20};
};

}  // namespace

LocalDevice& HostDevice() {
  static Host* const host = new Host;
  return *host;
}

absl::StatusOr<UniqueFd> CreateHostMemory(uint64_t bytes) {
  UniqueFd memory(memfd_create("gpumemd", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  // Its mode stops a reader from opening it anew, for writing, through /proc.
  if (!memory.valid() || fchmod(memory.get(), S_IRUSR) != 0 ||
      ftruncate(memory.get(), static_cast<off_t>(bytes)) != 0 ||
      fcntl(memory.get(), F_ADD_SEALS,
            F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    return ErrnoError("create " + FormatBytes(bytes) + " of host memory");
  }
  return memory;
}

}  // namespace gpumemd
