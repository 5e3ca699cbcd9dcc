#include "platform/gpu_region.h"

#include <dlfcn.h>
#include <fcntl.h>

#include <atomic>

#include "absl/strings/str_format.h"
#include "platform/nccl_library.h"
#include "platform/placement.h"
#include "platform/status_macros.h"
#include "platform/text.h"

namespace gpumemd {
namespace {

// CU_MEM_HANDLE_TYPE_FABRIC and its size, which CUDA 12.2's header lacks.
constexpr auto kFabricType = static_cast<CUmemAllocationHandleType>(0x8);
constexpr size_t kFabricHandleBytes = 64;

bool CanReach(const CudaDriver& driver, int ordinal, int owner_ordinal) {
  CUdevice device = 0;
  CUdevice owner = 0;
  int can = 0;
  return driver.cuDeviceGet(&device, ordinal) == CUDA_SUCCESS &&
         driver.cuDeviceGet(&owner, owner_ordinal) == CUDA_SUCCESS &&
         driver.cuDeviceCanAccessPeer(&can, device, owner) == CUDA_SUCCESS &&
         can != 0;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Region>> GpuRegion::Reserve(
    const CudaDriver& driver, int ordinal, uint64_t bytes) {
  CUdeviceptr address = 0;
  RETURN_IF_ERROR(
      driver.Check(driver.cuMemAddressReserve(&address, bytes, 0, 0, 0),
                   "reserve GPU addresses"));
  return std::make_unique<GpuRegion>(driver, ordinal, address, bytes);
}

absl::StatusOr<LocalDevice::Allocation> GpuRegion::AllocateWithNccl(
    const CudaDriver& driver, int ordinal, uint64_t bytes) {
  ASSIGN_OR_RETURN(void* nccl, NcclLibrary());
  const auto allocate =
      reinterpret_cast<int (*)(void**, size_t)>(dlsym(nccl, "ncclMemAlloc"));
  const auto free =
      reinterpret_cast<int (*)(void*)>(dlsym(nccl, "ncclMemFree"));
  if (allocate == nullptr || free == nullptr) {
    return absl::FailedPreconditionError(
        "this NCCL has no ncclMemAlloc; install 2.19 or later");
  }
  void* data = nullptr;
  if (const int result = allocate(&data, bytes); result != 0) {
    // NCCL has one code for every failure of CUDA.
    return absl::ResourceExhaustedError(absl::StrFormat(
        "ncclMemAlloc found no room for %s on the GPU (NCCL error %d); "
        "nvidia-smi and `gpumemctl status` show who holds its memory",
        FormatBytes(bytes), result));
  }
  CUmemGenericAllocationHandle memory = 0;
  if (driver.cuMemRetainAllocationHandle(&memory, data) != CUDA_SUCCESS) {
    free(data);
    return absl::FailedPreconditionError(
        "ncclMemAlloc gave memory that cannot be shared; unset "
        "NCCL_CUMEM_ENABLE, and run `gpumemctl doctor`");
  }
  // NCCL's own reference is the one that the region releases.
  driver.cuMemRelease(memory);

  // NCCL may have rounded the size up without telling.
  const auto address = reinterpret_cast<CUdeviceptr>(data);
  size_t mapped = 0;
  if (driver.cuPointerGetAttribute(&mapped, CU_POINTER_ATTRIBUTE_MAPPING_SIZE,
                                   address) == CUDA_SUCCESS &&
      mapped > bytes) {
    bytes = mapped;
  }
  auto region = std::make_unique<GpuRegion>(driver, ordinal, address, bytes);
  region->memory_ = memory;

  int descriptor = -1;
  RETURN_IF_ERROR(driver.Check(
      driver.cuMemExportToShareableHandle(
          &descriptor, memory, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0),
      "export GPU memory"));
  fcntl(descriptor, F_SETFD, FD_CLOEXEC);
  return LocalDevice::Allocation{std::move(region), UniqueFd(descriptor)};
}

GpuRegion::GpuRegion(const CudaDriver& driver, int ordinal, CUdeviceptr address,
                     uint64_t bytes)
    : Region(reinterpret_cast<void*>(address), bytes),
      driver_(driver),
      ordinal_(ordinal) {}

GpuRegion::~GpuRegion() {
  Unmap();
  if (owns_addresses_) driver_.cuMemAddressFree(address(), bytes());
}

absl::Status GpuRegion::Map(int descriptor, bool read_only) {
  return Import(reinterpret_cast<void*>(static_cast<intptr_t>(descriptor)),
                CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, read_only);
}

absl::Status GpuRegion::MapFabric(std::string_view handle, bool read_only) {
  if (handle.size() != kFabricHandleBytes) {
    return absl::InvalidArgumentError("a fabric handle has 64 bytes");
  }
  return Import(std::string(handle).data(), kFabricType, read_only);
}

absl::Status GpuRegion::MapFrom(Region& other) {
  auto& source = static_cast<GpuRegion&>(other);
  driver_.cuMemUnmap(source.address(), source.bytes());
  return MapHandle(*std::exchange(source.memory_, std::nullopt), false);
}

absl::StatusOr<std::unique_ptr<Region>> GpuRegion::Part(uint64_t offset,
                                                        uint64_t bytes) {
  auto part =
      std::make_unique<GpuRegion>(driver_, ordinal_, address() + offset, bytes);
  part->owns_addresses_ = false;
  return part;
}

void GpuRegion::Unmap() {
  if (!memory_) return;
  // These fail only once CUDA has shut down, which has freed everything.
  driver_.cuMemUnmap(address(), bytes());
  driver_.cuMemRelease(*std::exchange(memory_, std::nullopt));
}

absl::StatusOr<std::string> GpuRegion::ExportFabric() {
  std::string handle(kFabricHandleBytes, '\0');
  RETURN_IF_ERROR(
      driver_.Check(driver_.cuMemExportToShareableHandle(
                        handle.data(), memory_.value_or(0), kFabricType, 0),
                    "export a fabric handle"));
  return handle;
}

absl::Status GpuRegion::Import(void* shared, CUmemAllocationHandleType type,
                               bool read_only) {
  CUmemGenericAllocationHandle memory = 0;
  RETURN_IF_ERROR(driver_.Check(
      driver_.cuMemImportFromShareableHandle(&memory, shared, type),
      "import GPU memory"));
  return MapHandle(memory, read_only);
}

absl::Status GpuRegion::MapHandle(CUmemGenericAllocationHandle memory,
                                  bool read_only) {
  Unmap();
  // A handle maps whole or not at all, which checks its size.
  absl::Status status =
      driver_.Check(driver_.cuMemMap(address(), bytes(), 0, memory, 0),
                    "map " + FormatBytes(bytes()) + " of GPU memory");
  if (!status.ok()) {
    driver_.cuMemRelease(memory);
    return status;
  }
  memory_ = memory;
  status = SetAccess(read_only);
  if (!status.ok()) Unmap();
  return status;
}

absl::Status GpuRegion::SetAccess(bool read_only) {
  const auto grant = [&](int ordinal) {
    const CUmemAccessDesc access{
        .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = ordinal},
        .flags = read_only ? CU_MEM_ACCESS_FLAGS_PROT_READ
                           : CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    return driver_.Check(
        driver_.cuMemSetAccess(address(), bytes(), &access, 1),
        absl::StrFormat("give cuda:%d access to a segment on cuda:%d", ordinal,
                        ordinal_));
  };
  RETURN_IF_ERROR(grant(ordinal_));
  for (int peer = 0; peer < std::ssize(*VisibleGpus()); ++peer) {
    if (peer == ordinal_ || !CanReach(driver_, peer, ordinal_)) continue;
    // A full or faulty peer must not cost a GPU the use of its own pool.
    static std::atomic<bool> said = false;
    if (const absl::Status status = grant(peer);
        !status.ok() && !said.exchange(true)) {
      absl::FPrintF(stderr, "gpumemd %s; its kernels cannot use that pool\n",
                    status.message());
    }
  }
  return absl::OkStatus();
}

absl::Status GpuRegion::CheckPlacement() const {
  CUmemAllocationProp properties{};
  RETURN_IF_ERROR(driver_.Check(driver_.cuMemGetAllocationPropertiesFromHandle(
                                    &properties, memory_.value_or(0)),
                                "examine GPU memory"));
  // The handle's ordinal may be the exporter's. A pointer's is our own.
  int ordinal = -1;
  if (driver_.cuPointerGetAttribute(&ordinal,
                                    CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                                    address()) != CUDA_SUCCESS) {
    ordinal = properties.location.id;
  }
  if (properties.location.type == CU_MEM_LOCATION_TYPE_DEVICE &&
      ordinal == ordinal_) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError("the segment lies on another device");
}

absl::Status CheckPlacement(const Region& region) {
  return static_cast<const GpuRegion&>(region).CheckPlacement();
}

}  // namespace gpumemd
