#include <array>
#include <mutex>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_format.h"
#include "platform/cuda_driver.h"
#include "platform/gpu_region.h"
#include "platform/local_device.h"
#include "platform/status_macros.h"

namespace gpumemd {
namespace {

class EventMark final : public StreamMark {
 public:
  EventMark(const CudaDriver& driver, CUevent event)
      : driver_(driver), event_(event) {}
  ~EventMark() override { driver_.cuEventDestroy(event_); }

  // After any other error, no work runs any more.
  bool Reached() override {
    return driver_.cuEventQuery(event_) != CUDA_ERROR_NOT_READY;
  }
  void Await() override { driver_.cuEventSynchronize(event_); }

 private:
  const CudaDriver& driver_;
  CUevent event_;
};

class Gpu final : public LocalDevice {
 public:
  Gpu(const CudaDriver& driver, int ordinal, CUdevice device, DeviceInfo info)
      : driver_(driver),
        ordinal_(ordinal),
        device_(device),
        info_(std::move(info)) {}

  const DeviceInfo& info() const override { return info_; }

  absl::StatusOr<std::unique_ptr<Region>> Reserve(uint64_t bytes) override {
    return GpuRegion::Reserve(driver_, ordinal_, bytes);
  }

  absl::StatusOr<Allocation> Allocate(uint64_t bytes) override {
    bytes = RoundUp(bytes, info_.granularity);
    if (VisibleGpus()->size() == 1) {
      return GpuRegion::AllocateWithNccl(driver_, ordinal_, bytes);
    }
    // ncclMemAlloc uses the GPU of the current context.
    absl::StatusOr<Allocation> allocation;
    RETURN_IF_ERROR(InContext([&] {
      allocation = GpuRegion::AllocateWithNccl(driver_, ordinal_, bytes);
      return allocation.status();
    }));
    return allocation;
  }

  absl::Status Synchronize() override {
    unsigned flags = 0;
    int active = 0;
    driver_.cuDevicePrimaryCtxGetState(device_, &flags, &active);
    if (active == 0) return absl::OkStatus();
    return InContext([&] {
      return driver_.Check(driver_.cuCtxSynchronize(), "wait for the GPU");
    });
  }

  absl::Status Zero(void* data, uint64_t bytes) override {
    return RunOnOwnStream("zero GPU memory", [&] {
      return driver_.cuMemsetD8Async(reinterpret_cast<CUdeviceptr>(data), 0,
                                     bytes, stream_);
    });
  }

  absl::Status Copy(void* to, const void* from, uint64_t bytes) override {
    return RunOnOwnStream("copy GPU memory", [&] {
      return driver_.cuMemcpyAsync(reinterpret_cast<CUdeviceptr>(to),
                                   reinterpret_cast<CUdeviceptr>(from), bytes,
                                   stream_);
    });
  }

  absl::Status Pin(void* host_data, uint64_t bytes) override {
    return InContext([&] {
      return driver_.Check(driver_.cuMemHostRegister(host_data, bytes, 0),
                           "pin host memory");
    });
  }

  absl::StatusOr<std::unique_ptr<StreamMark>> Mark(
      CUstream_st* stream) override {
    std::unique_ptr<StreamMark> mark;
    RETURN_IF_ERROR(InContext([&] {
      CUevent event = nullptr;
      RETURN_IF_ERROR(
          driver_.Check(driver_.cuEventCreate(&event, CU_EVENT_DISABLE_TIMING),
                        "create an event"));
      mark = std::make_unique<EventMark>(driver_, event);
      return driver_.Check(driver_.cuEventRecord(event, stream),
                           "record an event");
    }));
    return mark;
  }

 private:
  // Runs `work` in the primary context, the one that the CUDA runtime uses.
  absl::Status InContext(absl::FunctionRef<absl::Status()> work) {
    {
      const std::lock_guard lock(mutex_);
      if (context_ == nullptr) {
        CUcontext context = nullptr;
        RETURN_IF_ERROR(
            driver_.Check(driver_.cuDevicePrimaryCtxRetain(&context, device_),
                          "create a CUDA context"));
        context_ = context;
      }
    }
    RETURN_IF_ERROR(driver_.Check(driver_.cuCtxPushCurrent(context_),
                                  "enter the CUDA context"));
    absl::Status status = work();
    CUcontext left = nullptr;
    driver_.cuCtxPopCurrent(&left);
    return status;
  }

  // The stream does not wait for the caller's work.
  absl::Status RunOnOwnStream(std::string_view action,
                              absl::FunctionRef<CUresult()> launch) {
    return InContext([&] {
      {
        const std::lock_guard lock(mutex_);
        if (stream_ == nullptr) {
          RETURN_IF_ERROR(driver_.Check(
              driver_.cuStreamCreate(&stream_, CU_STREAM_NON_BLOCKING),
              action));
        }
      }
      RETURN_IF_ERROR(driver_.Check(launch(), action));
      return driver_.Check(driver_.cuStreamSynchronize(stream_), action);
    });
  }

  const CudaDriver& driver_;
  const int ordinal_;
  const CUdevice device_;
  const DeviceInfo info_;
  // Guards the making of these two, which then stay.
  std::mutex mutex_;
  CUcontext context_ = nullptr;
  CUstream stream_ = nullptr;
};

// As nvidia-smi writes it.
std::string FormatUuid(const CUuuid& uuid) {
  std::string text = "GPU";
  for (int i = 0; i < 16; ++i) {
    if (i == 0 || i == 4 || i == 6 || i == 8 || i == 10) text += '-';
    absl::StrAppendFormat(&text, "%02x", static_cast<uint8_t>(uuid.bytes[i]));
  }
  return text;
}

absl::StatusOr<LocalDevice*> OpenGpu(const CudaDriver& driver, int ordinal) {
  const auto check = [&](CUresult result) {
    return driver.Check(result, absl::StrFormat("examine GPU %d", ordinal));
  };
  CUdevice device = 0;
  CUuuid uuid{};
  std::array<char, 256> model{};
  size_t total = 0;
  RETURN_IF_ERROR(check(driver.cuDeviceGet(&device, ordinal)));
  RETURN_IF_ERROR(check(driver.cuDeviceGetUuid_v2(&uuid, device)));
  RETURN_IF_ERROR(
      check(driver.cuDeviceGetName(model.data(), model.size() - 1, device)));
  RETURN_IF_ERROR(check(driver.cuDeviceTotalMem(&total, device)));
  const auto has = [&](CUdevice_attribute attribute) {
    int value = 0;
    driver.cuDeviceGetAttribute(&value, attribute, device);
    return value != 0;
  };
  const bool vmm =
      has(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) &&
      has(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED);
  size_t granularity = size_t{2} << 20;
  if (vmm) {
    const CUmemAllocationProp properties{
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
        .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = ordinal}};
    RETURN_IF_ERROR(check(driver.cuMemGetAllocationGranularity(
        &granularity, &properties, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED)));
  }
  return new Gpu(
      driver, ordinal, device,
      {.id = FormatUuid(uuid),
       .model = model.data(),
       .total_bytes = total,
       .granularity = granularity,
       .supports_vmm = vmm,
       .supports_multicast = has(CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED)});
}

absl::StatusOr<std::vector<LocalDevice*>> OpenGpus() {
  const absl::StatusOr<CudaDriver>& driver = CudaDriver::Get();
  RETURN_IF_ERROR(driver.status());
  int count = 0;
  RETURN_IF_ERROR(
      driver->Check(driver->cuDeviceGetCount(&count), "count the GPUs"));
  std::vector<LocalDevice*> gpus(count);
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    ASSIGN_OR_RETURN(gpus[ordinal], OpenGpu(*driver, ordinal));
  }
  return gpus;
}

}  // namespace

const absl::StatusOr<std::vector<LocalDevice*>>& VisibleGpus() {
  static const auto* const gpus =
      new absl::StatusOr<std::vector<LocalDevice*>>(OpenGpus());
  return *gpus;
}

int CudaDriverVersion() {
  int version = 0;
  const absl::StatusOr<CudaDriver>& driver = CudaDriver::Get();
  if (driver.ok()) driver->cuDriverGetVersion(&version);
  return version;
}

}  // namespace gpumemd
