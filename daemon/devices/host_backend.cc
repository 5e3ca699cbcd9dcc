#include "daemon/devices/backend.h"
#include "platform/status_macros.h"

namespace gpumemd {
namespace {

class HostBackend final : public Backend {
 public:
  const DeviceInfo& info() const override { return HostDevice().info(); }
  std::string device_file() const override { return ""; }

  absl::StatusOr<Capabilities> Probe() override {
    RETURN_IF_ERROR(Allocate(1).status());
    return Capabilities{
        .fabric = absl::UnimplementedError("host memory has no fabric")};
  }

  absl::StatusOr<Held> Allocate(uint64_t bytes) override {
    Held memory{.bytes = RoundUp(bytes, info().granularity)};
    ASSIGN_OR_RETURN(memory.descriptor, CreateHostMemory(memory.bytes));
    return memory;
  }

  absl::Status CheckAdoptable(int, uint64_t) override {
    return absl::InvalidArgumentError(
        "host memory is never adopted; let the daemon allocate it");
  }

  absl::StatusOr<absl::Duration> Copy(std::span<const CopyJob>, bool) override {
    return absl::InternalError("a host pool sleeps where it is");
  }

  void SetSpares(std::vector<uint64_t>) override {}
  uint64_t spare_bytes() const override { return 0; }
  void SetInService(bool) override {}
};

}  // namespace

std::unique_ptr<Backend> NewHostBackend() {
  return std::make_unique<HostBackend>();
}

}  // namespace gpumemd
