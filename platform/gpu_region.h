#ifndef GPUMEMD_PLATFORM_GPU_REGION_H_
#define GPUMEMD_PLATFORM_GPU_REGION_H_

#include <memory>
#include <optional>

#include "platform/cuda_driver.h"
#include "platform/local_device.h"

namespace gpumemd {

// A Region of GPU addresses. None of this needs a context.
class GpuRegion final : public Region {
 public:
  static absl::StatusOr<std::unique_ptr<Region>> Reserve(
      const CudaDriver& driver, int ordinal, uint64_t bytes);

  // Calls ncclMemAlloc, whose GPU must be `ordinal`, and takes over what it
  // made: ncclMemFree would create a context.
  static absl::StatusOr<LocalDevice::Allocation> AllocateWithNccl(
      const CudaDriver& driver, int ordinal, uint64_t bytes);

  GpuRegion(const CudaDriver& driver, int ordinal, CUdeviceptr address,
            uint64_t bytes);
  ~GpuRegion() override;

  absl::Status Map(int descriptor, bool read_only) override;
  absl::Status MapFabric(std::string_view handle, bool read_only) override;
  absl::Status MapFrom(Region& other) override;
  absl::StatusOr<std::unique_ptr<Region>> Part(uint64_t offset,
                                               uint64_t bytes) override;
  void Unmap() override;
  absl::Status MakeReadOnly() override { return SetAccess(true); }
  absl::StatusOr<std::string> ExportFabric() override;

  absl::Status CheckPlacement() const;

 private:
  CUdeviceptr address() const { return reinterpret_cast<CUdeviceptr>(data()); }
  absl::Status Import(void* shared, CUmemAllocationHandleType type,
                      bool read_only);
  // Owns `memory` from here on, even if it fails.
  absl::Status MapHandle(CUmemGenericAllocationHandle memory, bool read_only);
  // For the GPU and, as ncclMemAlloc does, for every other that can reach it.
  absl::Status SetAccess(bool read_only);

  const CudaDriver& driver_;
  const int ordinal_;
  bool owns_addresses_ = true;
  std::optional<CUmemGenericAllocationHandle> memory_;
};

}  // namespace gpumemd

#endif  // GPUMEMD_PLATFORM_GPU_REGION_H_
