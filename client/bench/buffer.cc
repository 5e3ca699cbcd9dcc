#include "client/bench/buffer.h"

#include <algorithm>
#include <cstdlib>
#include <string>

#include "absl/strings/str_cat.h"
#include "kernels/float_type.h"
#include "platform/local_device.h"
#include "platform/status_macros.h"
#include "platform/text.h"

#if GPUMEMD_HAS_CUDA
#include <cuda_runtime_api.h>

#include "platform/cuda_driver.h"
#endif

namespace gpumemd::bench {
namespace {

constexpr uint64_t kChunk = kPeriod << 12;

// The low bytes are the element's.
uint64_t Encode(DType dtype, int value) {
  const auto real = static_cast<float>(value);
  switch (dtype) {
    case DType::kFloat16:
      return kernels::Float16::Narrow(real);
    case DType::kBFloat16:
      return kernels::BFloat16::Narrow(real);
    case DType::kFloat32:
      return kernels::BitCast<uint32_t>(real);
    case DType::kFloat64:
      return kernels::BitCast<uint64_t>(static_cast<double>(value));
    default:
      return value;
  }
}

// Whole periods, to cover a chunk of `count` elements.
std::string Spell(DType dtype, const Pattern& pattern, uint64_t count) {
  std::string period;
  for (uint64_t i = 0; i < kPeriod; ++i) {
    const uint64_t bits = Encode(dtype, pattern(i));
    period.append(reinterpret_cast<const char*>(&bits), DTypeSize(dtype));
  }
  std::string chunk;
  for (uint64_t i = 0; i < std::min(count, kChunk); i += kPeriod) {
    chunk += period;
  }
  return chunk;
}

}  // namespace

absl::Status UseDevice([[maybe_unused]] Device device) {
#if GPUMEMD_HAS_CUDA
  if (device.is_host()) return absl::OkStatus();
  if (const cudaError_t error = cudaSetDevice(device.ordinal())) {
    return absl::InternalError(absl::StrCat("cannot use ", device.ToString(),
                                            ": ", cudaGetErrorString(error)));
  }
#endif
  return absl::OkStatus();
}

absl::StatusOr<bool> CanAccessPeer([[maybe_unused]] Device from,
                                   [[maybe_unused]] Device to) {
  int can = 0;
#if GPUMEMD_HAS_CUDA
  const absl::StatusOr<CudaDriver>& driver = CudaDriver::Get();
  RETURN_IF_ERROR(driver.status());
  CUdevice device = 0;
  CUdevice peer = 0;
  CUresult result = driver->cuDeviceGet(&device, from.ordinal());
  if (result == CUDA_SUCCESS) result = driver->cuDeviceGet(&peer, to.ordinal());
  if (result == CUDA_SUCCESS) {
    result = driver->cuDeviceCanAccessPeer(&can, device, peer);
  }
  RETURN_IF_ERROR(driver->Check(result, "ask for peer access"));
#endif
  return can != 0;
}

absl::StatusOr<bool> MayReadAndWrite([[maybe_unused]] Device gpu,
                                     [[maybe_unused]] const void* data) {
#if GPUMEMD_HAS_CUDA
  const absl::StatusOr<CudaDriver>& driver = CudaDriver::Get();
  RETURN_IF_ERROR(driver.status());
  const CUmemLocation location = {.type = CU_MEM_LOCATION_TYPE_DEVICE,
                                  .id = gpu.ordinal()};
  unsigned long long access = 0;  // NOLINT(google-runtime-int)
  RETURN_IF_ERROR(
      driver->Check(driver->cuMemGetAccess(&access, &location,
                                           reinterpret_cast<CUdeviceptr>(data)),
                    "ask for a GPU's access to memory"));
  return access == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
#else
  return false;
#endif
}

absl::Status Copy(Device device, void* to, const void* from, uint64_t bytes) {
  if (device.is_host()) return HostDevice().Copy(to, from, bytes);
  RETURN_IF_ERROR(VisibleGpus().status());
  return VisibleGpus()->at(device.ordinal())->Copy(to, from, bytes);
}

absl::StatusOr<std::shared_ptr<void>> AllocatePlain(Device device,
                                                    uint64_t bytes) {
  void* data = device.is_host() ? std::malloc(bytes) : nullptr;
  if (data != nullptr) return std::shared_ptr<void>(data, std::free);
#if GPUMEMD_HAS_CUDA
  if (!device.is_host() && cudaMalloc(&data, bytes) == cudaSuccess) {
    return std::shared_ptr<void>(data, cudaFree);
  }
#endif
  return absl::ResourceExhaustedError(
      absl::StrCat(device.ToString(), " has no room for ", FormatBytes(bytes),
                   "; choose a smaller size"));
}

absl::Status Buffer::Fill(const Pattern& pattern) const {
  const std::string chunk = Spell(dtype, pattern, count);
  const uint64_t element = DTypeSize(dtype);
  for (uint64_t first = 0; first < count; first += kChunk) {
    RETURN_IF_ERROR(Copy(device, data + first * element, chunk.data(),
                         std::min(kChunk, count - first) * element));
  }
  return absl::OkStatus();
}

absl::StatusOr<uint64_t> Buffer::CountWrong(const Pattern& pattern) const {
  const std::string expected = Spell(dtype, pattern, count);
  const uint64_t element = DTypeSize(dtype);
  std::string found;
  uint64_t wrong = 0;
  for (uint64_t first = 0; first < count; first += kChunk) {
    found.resize(std::min(kChunk, count - first) * element);
    RETURN_IF_ERROR(
        Copy(device, found.data(), data + first * element, found.size()));
    if (expected.starts_with(found)) continue;
    for (uint64_t at = 0; at < found.size(); at += element) {
      wrong += found.compare(at, element, expected, at, element) != 0;
    }
  }
  return wrong;
}

}  // namespace gpumemd::bench
