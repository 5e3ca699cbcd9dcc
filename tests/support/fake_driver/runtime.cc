// The CUDA runtime on the fake libcuda, as far as resume calls it. The real one
// is linked statically and needs the real driver, so the linker's --wrap puts
// these in its place. Resume's two launches are done on the CPU, at once, by
// copies that the fake checks. No other kernel runs.
#include "kernels/cuda/runtime.h"

#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <span>
#include <vector>

#include "kernels/digest/digest.h"
#include "platform/cuda_driver.h"

namespace gpumemd {
namespace {

const CudaDriver& Driver() { return CudaDriver::Get().value(); }

// For what gpumemd does not itself call in the driver.
template <typename... Arguments>
int Call(const char* name, Arguments... arguments) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  return reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name))(
      arguments...);
}

// The runtime's errors have the numbers of the driver's.
cudaError_t Error(int result) { return static_cast<cudaError_t>(result); }

cudaError_t Enter(int ordinal) {
  CUcontext context = nullptr;
  const CUresult result = Driver().cuDevicePrimaryCtxRetain(&context, ordinal);
  return Error(result != CUDA_SUCCESS ? result
                                      : Call("cuCtxSetCurrent", context));
}

// As the real runtime, this gives a thread that has no context one on GPU 0.
const CudaDriver& Entered() {
  CUcontext context = nullptr;
  Call("cuCtxGetCurrent", &context);
  if (context == nullptr) Enter(0);
  return Driver();
}

cudaError_t Copy(void* to, const void* from, size_t bytes, CUstream stream) {
  return Error(Entered().cuMemcpyAsync(reinterpret_cast<CUdeviceptr>(to),
                                       reinterpret_cast<CUdeviceptr>(from),
                                       bytes, stream));
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" {

cudaError_t __wrap_cudaSetDevice(int ordinal) { return Enter(ordinal); }
cudaError_t __wrap_cudaGetLastError() { return cudaSuccess; }

cudaError_t __wrap_cudaDeviceGetAttribute(int* value, cudaDeviceAttr name,
                                          int ordinal) {
  return Error(Driver().cuDeviceGetAttribute(
      value, static_cast<CUdevice_attribute>(name), ordinal));
}

cudaError_t __wrap_cudaFuncGetAttributes(cudaFuncAttributes*, const void*) {
  Entered();
  return cudaSuccess;
}

cudaError_t __wrap_cudaMalloc(void** data, size_t bytes) {
  Entered();
  return Call("ncclMemAlloc", data, std::max<size_t>(bytes, 1)) == 0
             ? cudaSuccess
             : cudaErrorMemoryAllocation;
}

cudaError_t __wrap_cudaFree(void* data) {
  Entered();
  return Error(Call("ncclMemFree", data));
}

cudaError_t __wrap_cudaMallocHost(void** data, size_t bytes) {
  Entered();
  *data = std::malloc(bytes);
  return cudaSuccess;
}

cudaError_t __wrap_cudaFreeHost(void* data) {
  Entered();
  std::free(data);
  return cudaSuccess;
}

cudaError_t __wrap_cudaHostRegister(void* data, size_t bytes, unsigned flags) {
  return Error(Entered().cuMemHostRegister(data, bytes, flags));
}

cudaError_t __wrap_cudaHostUnregister(void*) {
  Entered();
  return cudaSuccess;
}

cudaError_t __wrap_cudaMemcpyAsync(void* to, const void* from, size_t bytes,
                                   cudaMemcpyKind, cudaStream_t stream) {
  return Copy(to, from, bytes, stream);
}

cudaError_t __wrap_cudaMemsetAsync(void* to, int value, size_t bytes,
                                   cudaStream_t stream) {
  return Error(Entered().cuMemsetD8Async(reinterpret_cast<CUdeviceptr>(to),
                                         value, bytes, stream));
}

cudaError_t __wrap_cudaStreamCreateWithFlags(cudaStream_t* stream,
                                             unsigned flags) {
  return Error(Entered().cuStreamCreate(stream, flags));
}

cudaError_t __wrap_cudaStreamDestroy(cudaStream_t stream) {
  return Error(Call("cuStreamDestroy_v2", stream));
}

cudaError_t __wrap_cudaStreamSynchronize(cudaStream_t stream) {
  return Error(Entered().cuStreamSynchronize(stream));
}

cudaError_t __wrap_cudaStreamQuery(cudaStream_t stream) {
  return __wrap_cudaStreamSynchronize(stream);
}

cudaError_t __wrap_cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t,
                                       unsigned) {
  return __wrap_cudaStreamSynchronize(stream);
}

cudaError_t __wrap_cudaStreamIsCapturing(cudaStream_t stream,
                                         cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return __wrap_cudaStreamSynchronize(stream);
}

cudaError_t __wrap_cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) {
  Entered();
  return cudaSuccess;
}

cudaError_t __wrap_cudaEventCreateWithFlags(cudaEvent_t* event,
                                            unsigned flags) {
  return Error(Entered().cuEventCreate(event, flags));
}

cudaError_t __wrap_cudaEventDestroy(cudaEvent_t event) {
  return Error(Driver().cuEventDestroy(event));
}

cudaError_t __wrap_cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return Error(Entered().cuEventRecord(event, stream));
}

cudaError_t __wrap_cudaEventQuery(cudaEvent_t event) {
  return Error(Entered().cuEventQuery(event));
}

cudaError_t __wrap_cudaEventSynchronize(cudaEvent_t event) {
  return Error(Entered().cuEventSynchronize(event));
}

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

namespace kernels::cuda {

absl::Status LaunchDigests(int ordinal, const DigestLaunch& launch,
                           CUstream_st* stream) {
  return OnDevice(ordinal, "take the digests", [&] {
    std::vector<Sums> sums(launch.block_count);
    std::vector<char> bytes(kDigestTileBytes);
    for (DigestTile tile : std::span(launch.tiles, launch.tile_count)) {
      const cudaError_t error =
          Copy(bytes.data(), tile.data, tile.bytes, stream);
      if (error != cudaSuccess) return error;
      tile.data = bytes.data();
      SumTiles({&tile, 1}, sums.data());
    }
    std::ranges::copy(sums, launch.sums);
    std::atomic_ref(*launch.seal).store(launch.seal_value);
    return cudaSuccess;
  });
}

absl::Status LaunchCopies(int ordinal, const CopyTile* tiles, uint32_t count,
                          CUstream_st* stream) {
  return OnDevice(ordinal, "copy the small tensors", [&] {
    for (const CopyTile& tile : std::span(tiles, count)) {
      const cudaError_t error = Copy(tile.to, tile.from, tile.bytes, stream);
      if (error != cudaSuccess) return error;
    }
    return cudaSuccess;
  });
}

}  // namespace kernels::cuda
}  // namespace gpumemd
