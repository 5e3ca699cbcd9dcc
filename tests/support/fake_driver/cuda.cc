// libcuda's devices, contexts, streams and events, as far as gpumemd calls
// them. They keep the rules that the real ones are documented or were seen to.
#include <cuda.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <fstream>
#include <map>
#include <mutex>
#include <optional>
#include <sstream>
#include <vector>

#include "tests/support/fake_driver/machine.h"
#include "tests/support/fake_driver/process.h"

namespace gpumemd::fake {
namespace {

struct Process {
  std::mutex mutex;
  // Of the first cuInit, which every later one repeats.
  std::optional<CUresult> start;
  std::vector<int> gpus;  // By ordinal.
  // A context's handle points at its element.
  std::array<bool, kMostGpus> has_context{};
  // The ordinal that each stream and event was made on, by its handle.
  std::map<const void*, int> owners;
};

Process& Self() {
  static auto* const process = new Process;
  return *process;
}

thread_local std::vector<CUcontext> context_stack;

// CUDA reads CUDA_VISIBLE_DEVICES up to the first name that it does not know.
std::vector<int> ChosenGpus() {
  const char* chosen = std::getenv("CUDA_VISIBLE_DEVICES");
  std::istringstream list(chosen == nullptr ? "0,1,2,3,4,5,6,7" : chosen);
  std::vector<int> gpus;
  for (std::string name; std::getline(list, name, ',');) {
    int gpu = GpuCount() - 1;
    while (gpu >= 0 && name != std::to_string(gpu) && name != UuidOf(gpu))
      --gpu;
    if (gpu < 0) break;
    if (!Is("faulty", gpu)) gpus.push_back(gpu);
  }
  // It shows one MIG instance, and then nothing else.
  for (const int gpu : gpus) {
    if (Is("mig", gpu)) return {gpu};
  }
  return gpus;
}

CUresult Start() {
  const std::vector<int> gpus = ChosenGpus();
  if (gpus.empty()) return CUDA_ERROR_NO_DEVICE;
  if (Exists("not-ready")) {
    const int count = OpenLocked("not-ready", O_APPEND);
    const bool counted = write(count, ".", 1) == 1;
    close(count);
    if (counted) return CUDA_ERROR_SYSTEM_NOT_READY;
  }
  if (const CUresult result = Fallible()) return result;
  for (const int gpu : gpus) OpenLocked("nvidia" + std::to_string(gpu));
  Self().gpus = gpus;
  return CUDA_SUCCESS;
}

CUresult Known(CUdevice device) {
  if (VisibleCount() == 0) return CUDA_ERROR_NOT_INITIALIZED;
  return GpuOf(device) < 0 ? CUDA_ERROR_INVALID_DEVICE : CUDA_SUCCESS;
}

CUresult Examine(CUdevice device) {
  const CUresult result = Known(device);
  return result != CUDA_SUCCESS ? result : Fallible();
}

template <typename Handle>
CUresult Create(Handle* handle) {
  if (const CUresult result = InContext()) return result;
  const std::lock_guard lock(Self().mutex);
  *handle = reinterpret_cast<Handle>(new char);
  Self().owners[*handle] = CurrentOrdinal();
  return CUDA_SUCCESS;
}

CUresult Destroy(void* handle) {
  const std::lock_guard lock(Self().mutex);
  if (Self().owners.erase(handle) == 0) return CUDA_ERROR_INVALID_HANDLE;
  delete static_cast<char*>(handle);
  return CUDA_SUCCESS;
}

bool IsOfAnotherContext(const void* handle) {
  const std::lock_guard lock(Self().mutex);
  const auto owner = Self().owners.find(handle);
  return owner != Self().owners.end() && owner->second != CurrentOrdinal();
}

}  // namespace

bool ShallFail() {
  static auto* const counters = [] {
    const int fd = open(PathOf("faults").c_str(), O_RDWR | O_CLOEXEC);
    void* shared = mmap(nullptr, 16, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    return static_cast<std::atomic<int64_t>*>(shared);
  }();
  return counters != MAP_FAILED && ++counters[0] == counters[1];
}

CUresult Fallible(bool valid) {
  if (ShallFail()) return CUDA_ERROR_UNKNOWN;
  return valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult InContext() {
  return context_stack.empty() ? CUDA_ERROR_INVALID_CONTEXT : Fallible();
}

CUresult OnStream(CUstream stream) {
  if (const CUresult result = InContext()) return result;
  return IsOfAnotherContext(stream) ? CUDA_ERROR_INVALID_HANDLE : CUDA_SUCCESS;
}

int VisibleCount() { return static_cast<int>(Self().gpus.size()); }

int GpuOf(int ordinal) {
  return ordinal >= 0 && ordinal < VisibleCount() ? Self().gpus[ordinal] : -1;
}

int OrdinalOf(int gpu) {
  const std::vector<int>& gpus = Self().gpus;
  const auto found = std::ranges::find(gpus, gpu);
  return found == gpus.end() ? -1 : static_cast<int>(found - gpus.begin());
}

int CurrentOrdinal() {
  if (context_stack.empty()) return -1;
  return static_cast<int>(reinterpret_cast<bool*>(context_stack.back()) -
                          Self().has_context.data());
}

bool ArePeers(int gpu, int other) {
  return gpu != other && !Is("apart", gpu) && !Is("apart", other);
}

int OpenLocked(const std::string& name, int flags) {
  const int fd = open(PathOf(name).c_str(), O_RDWR | O_CLOEXEC | flags, 0666);
  flock(fd, LOCK_SH);
  return fd;
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

CUresult cuInit(unsigned) {
  const std::lock_guard lock(Self().mutex);
  if (!Self().start) Self().start = Start();
  return *Self().start;
}

CUresult cuDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char** name) {
#define GPUMEMD_NAME(error) {error, #error}
  static const auto* const names = new std::map<CUresult, const char*>{
      GPUMEMD_NAME(CUDA_ERROR_ILLEGAL_ADDRESS),
      GPUMEMD_NAME(CUDA_ERROR_INVALID_CONTEXT),
      GPUMEMD_NAME(CUDA_ERROR_INVALID_DEVICE),
      GPUMEMD_NAME(CUDA_ERROR_INVALID_HANDLE),
      GPUMEMD_NAME(CUDA_ERROR_INVALID_VALUE),
      GPUMEMD_NAME(CUDA_ERROR_NO_DEVICE),
      GPUMEMD_NAME(CUDA_ERROR_NOT_INITIALIZED),
      GPUMEMD_NAME(CUDA_ERROR_NOT_PERMITTED),
      GPUMEMD_NAME(CUDA_ERROR_SYSTEM_NOT_READY),
      GPUMEMD_NAME(CUDA_ERROR_TOO_MANY_PEERS),
      GPUMEMD_NAME(CUDA_ERROR_UNKNOWN)};
#undef GPUMEMD_NAME
  *name = names->contains(error) ? names->at(error) : nullptr;
  return *name == nullptr ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  *count = VisibleCount();
  return Examine(0);
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return Examine(ordinal);
}

CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) {
  // A MIG instance has a UUID of its own.
  *uuid = {{'\xfa', Is("mig", GpuOf(device)) ? '\x11' : '\x4e'}};
  uuid->bytes[15] = static_cast<char>(GpuOf(device));
  return Examine(device);
}

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  std::strncpy(name, "Fake GPU", length);
  return Examine(device);
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice device) {
  *bytes = kGpuBytes;
  return Examine(device);
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute name,
                              CUdevice device) {
  *value = name == CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED ? 0 : 1;
  return Known(device);
}

CUresult cuDeviceCanAccessPeer(int* can, CUdevice device, CUdevice peer) {
  *can = ArePeers(GpuOf(device), GpuOf(peer)) ? 1 : 0;
  return Known(device) != CUDA_SUCCESS ? Known(device) : Known(peer);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  if (const CUresult result = Known(device)) return result;
  if (ShallFail()) return CUDA_ERROR_OUT_OF_MEMORY;
  const std::lock_guard lock(Self().mutex);
  if (!Self().has_context[device]) {
    std::ofstream(PathOf("context-" + std::to_string(getpid())), std::ios::app)
        << GpuOf(device);
  }
  Self().has_context[device] = true;
  *context = reinterpret_cast<CUcontext>(&Self().has_context[device]);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned*, int* active) {
  if (const CUresult result = Known(device)) return result;
  const std::lock_guard lock(Self().mutex);
  *active = Self().has_context[device] ? 1 : 0;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  if (ShallFail()) return CUDA_ERROR_UNKNOWN;
  context_stack.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext*) {
  context_stack.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = context_stack.empty() ? nullptr : context_stack.back();
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  if (!context_stack.empty()) context_stack.pop_back();
  if (context != nullptr) context_stack.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() { return InContext(); }
CUresult cuStreamCreate(CUstream* stream, unsigned) { return Create(stream); }
CUresult cuStreamDestroy(CUstream stream) { return Destroy(stream); }
CUresult cuStreamSynchronize(CUstream stream) { return OnStream(stream); }
CUresult cuEventCreate(CUevent* event, unsigned) { return Create(event); }
CUresult cuEventQuery(CUevent) { return CUDA_SUCCESS; }
CUresult cuEventSynchronize(CUevent) { return CUDA_SUCCESS; }
CUresult cuEventDestroy(CUevent event) { return Destroy(event); }

CUresult cuEventRecord(CUevent event, CUstream stream) {
  if (const CUresult result = OnStream(stream)) return result;
  return IsOfAnotherContext(event) ? CUDA_ERROR_INVALID_HANDLE : CUDA_SUCCESS;
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace gpumemd::fake
