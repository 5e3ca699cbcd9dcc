// libcuda and libnccl, as far as gpumemd calls them. They keep the rules that
// the real ones were seen to, and new memory holds garbage, as CUDA allows.
#include <cuda.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <mutex>
#include <random>
#include <sstream>
#include <vector>

#include "tests/support/fake_driver/machine.h"

namespace gpumemd::fake {
namespace {

namespace fs = std::filesystem;

constexpr size_t kGranularity = size_t{2} << 20;
constexpr std::string_view kMemoryPrefix = "nvidia-memory-";
constexpr int kFabricType = 0x8;

struct Memory {
  int fd = -1;
  std::string name;
  bool imported = false;
  int references = 1;

  int gpu() const { return name[kMemoryPrefix.size()] - '0'; }
  size_t bytes() const { return lseek(fd, 0, SEEK_END); }
};

struct Process {
  std::recursive_mutex mutex;
  std::vector<int> gpus;  // By ordinal.
  std::array<bool, kGpuCount> has_context{};
  std::map<CUdeviceptr, Memory*> mappings;
};

Process& Self() {
  static auto* const process = new Process;
  return *process;
}

thread_local std::vector<CUcontext> context_stack;

Memory& MemoryOf(CUmemGenericAllocationHandle handle) {
  return *reinterpret_cast<Memory*>(handle);
}

void* Pointer(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

bool ShallFail() {
  static auto* const counters = [] {
    const int fd = open(PathOf("faults").c_str(), O_RDWR | O_CLOEXEC);
    void* shared = mmap(nullptr, 16, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    return static_cast<std::atomic<int64_t>*>(shared);
  }();
  return counters != MAP_FAILED && ++counters[0] == counters[1];
}

CUresult Fallible(bool valid = true) {
  if (ShallFail()) return CUDA_ERROR_UNKNOWN;
  return valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult InContext() {
  return context_stack.empty() ? CUDA_ERROR_INVALID_CONTEXT : Fallible();
}

// The lock follows the open file, through sockets and mappings too.
int OpenLocked(const std::string& name, int flags = 0) {
  const int fd = open(PathOf(name).c_str(), O_RDWR | O_CLOEXEC | flags, 0666);
  flock(fd, LOCK_SH);
  return fd;
}

bool IsHeld(const fs::path& path) {
  const int fd = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  const bool held = fd >= 0 && flock(fd, LOCK_EX | LOCK_NB) != 0;
  if (!held) unlink(path.c_str());
  close(fd);
  return held;
}

size_t UsedBytes(int gpu) {
  const std::string prefix = std::string(kMemoryPrefix) + std::to_string(gpu);
  size_t used = 0;
  std::error_code gone;
  for (const fs::path& path : fs::directory_iterator(PathOf(""), gone)) {
    if (path.filename().string().starts_with(prefix) && IsHeld(path)) {
      const size_t bytes = fs::file_size(path, gone);
      used += gone ? 0 : bytes;
    }
  }
  return used;
}

Memory* NewMemory(int gpu, size_t bytes) {
  if (UsedBytes(gpu) + bytes > kGpuBytes) return nullptr;
  std::random_device random;
  std::array<char, 16> program{};
  prctl(PR_GET_NAME, program.data());
  const bool is_anchor = std::string_view(program.data()) == "gpumemd-agent" &&
                         Self().mappings.empty();
  const std::string id = (is_anchor ? "anchor" : "") +
                         std::to_string(random()) + std::to_string(random());
  auto* memory =
      new Memory{OpenLocked("new-" + id, O_CREAT),
                 std::string(kMemoryPrefix) + std::to_string(gpu) + "-" + id};
  const std::string garbage(kGranularity, '\xA5');
  for (size_t at = 0; at < bytes; at += kGranularity) {
    if (write(memory->fd, garbage.data(), garbage.size()) < 0) std::abort();
  }
  fs::rename(PathOf("new-" + id), PathOf(memory->name));
  return memory;
}

std::vector<int> VisibleGpus() {
  const char* chosen = std::getenv("CUDA_VISIBLE_DEVICES");
  std::istringstream list(chosen == nullptr ? "0,1" : chosen);
  std::vector<int> gpus;
  for (std::string name; std::getline(list, name, ',');) {
    for (int gpu = 0; gpu < kGpuCount; ++gpu) {
      if (name == std::to_string(gpu) || name == UuidOf(gpu))
        gpus.push_back(gpu);
    }
  }
  return gpus;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

CUresult cuInit(unsigned) {
  Self().gpus = VisibleGpus();
  for (const int gpu : Self().gpus) OpenLocked("nvidia" + std::to_string(gpu));
  return Self().gpus.empty() ? CUDA_ERROR_NO_DEVICE : Fallible();
}

CUresult cuDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char** name) {
  *name = error == CUDA_ERROR_NOT_PERMITTED ? "CUDA_ERROR_NOT_PERMITTED"
          : error == CUDA_ERROR_UNKNOWN     ? "CUDA_ERROR_UNKNOWN"
                                            : "CUDA_ERROR_INVALID_VALUE";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  *count = static_cast<int>(Self().gpus.size());
  return Fallible();
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return Fallible();
}

CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) {
  *uuid = {{'\xfa', '\x4e'}};
  uuid->bytes[15] = static_cast<char>(Self().gpus[device]);
  return Fallible();
}

CUresult cuDeviceGetName(char* name, int length, CUdevice) {
  std::strncpy(name, "Fake GPU", length);
  return Fallible();
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) {
  *bytes = kGpuBytes;
  return Fallible();
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute name, CUdevice) {
  *value = name == CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED ? 0 : 1;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  if (ShallFail()) return CUDA_ERROR_OUT_OF_MEMORY;
  const std::lock_guard lock(Self().mutex);
  std::ofstream(PathOf("context-" + std::to_string(getpid()))).flush();
  Self().has_context[device] = true;
  *context = reinterpret_cast<CUcontext>(&Self().has_context[device]);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned*, int* active) {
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

CUresult cuCtxSynchronize() { return InContext(); }
CUresult cuStreamCreate(CUstream*, unsigned) { return InContext(); }
CUresult cuStreamSynchronize(CUstream) { return InContext(); }
CUresult cuEventCreate(CUevent*, unsigned) { return InContext(); }
CUresult cuEventRecord(CUevent, CUstream) { return InContext(); }
CUresult cuEventQuery(CUevent) { return CUDA_SUCCESS; }
CUresult cuEventSynchronize(CUevent) { return CUDA_SUCCESS; }
CUresult cuEventDestroy(CUevent) { return CUDA_SUCCESS; }

CUresult cuMemHostRegister(void*, size_t, unsigned) {
  const fs::path stall = PathOf("stall");
  if (fs::exists(stall)) std::ofstream(stall, std::ios::app) << '.';
  while (fs::exists(stall)) usleep(1000);
  return InContext();
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes,
                         CUstream) {
  const CUresult result = InContext();
  if (result == CUDA_SUCCESS) std::memset(Pointer(to), value, bytes);
  return result;
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes,
                       CUstream) {
  const CUresult result = InContext();
  if (result == CUDA_SUCCESS) std::memcpy(Pointer(to), Pointer(from), bytes);
  return result;
}

CUresult cuMemGetAllocationGranularity(size_t* bytes,
                                       const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  *bytes = kGranularity;
  return Fallible();
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t bytes, size_t,
                             CUdeviceptr, unsigned long long) {  // NOLINT
  if (const CUresult result =
          Fallible(bytes > 0 && bytes % kGranularity == 0)) {
    return result;
  }
  *address = reinterpret_cast<CUdeviceptr>(
      mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t bytes) {
  munmap(Pointer(address), bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t offset,
                  CUmemGenericAllocationHandle handle,
                  unsigned long long) {  // NOLINT
  const std::lock_guard lock(Self().mutex);
  Memory& memory = MemoryOf(handle);
  if (const CUresult result = Fallible(offset == 0 && bytes == memory.bytes() &&
                                       !Self().mappings.contains(address))) {
    return result;
  }
  if (mmap(Pointer(address), bytes, PROT_NONE, MAP_SHARED | MAP_FIXED,
           memory.fd, 0) == MAP_FAILED) {
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  madvise(Pointer(address), bytes, MADV_DONTFORK);
  ++memory.references;
  Self().mappings[address] = &memory;
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t bytes,
                        const CUmemAccessDesc* access, size_t) {
  const bool writable = access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  mprotect(Pointer(address), bytes, PROT_READ | (writable ? PROT_WRITE : 0));
  return Fallible();
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  const std::lock_guard lock(Self().mutex);
  Memory* memory = &MemoryOf(handle);
  if (--memory->references == 0) {
    close(memory->fd);
    delete memory;
  }
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) {
  const std::lock_guard lock(Self().mutex);
  const auto mapping = Self().mappings.extract(address);
  if (mapping.empty()) return CUDA_ERROR_INVALID_VALUE;
  if (mmap(Pointer(address), bytes, PROT_NONE,
           MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == MAP_FAILED) {
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  return cuMemRelease(
      reinterpret_cast<CUmemGenericAllocationHandle>(mapping.mapped()));
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle* handle,
                                     void* data) {
  if (ShallFail()) return CUDA_ERROR_UNKNOWN;
  const std::lock_guard lock(Self().mutex);
  Memory* memory = Self().mappings.at(reinterpret_cast<CUdeviceptr>(data));
  ++memory->references;
  *handle = reinterpret_cast<CUmemGenericAllocationHandle>(memory);
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute,
                               CUdeviceptr address) {
  const std::lock_guard lock(Self().mutex);
  *static_cast<size_t*>(value) = Self().mappings.at(address)->bytes();
  return Fallible();
}

CUresult cuMemGetAllocationPropertiesFromHandle(
    CUmemAllocationProp* properties, CUmemGenericAllocationHandle handle) {
  const std::vector<int>& gpus = Self().gpus;
  properties->location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties->location.id = static_cast<int>(
      std::ranges::find(gpus, MemoryOf(handle).gpu()) - gpus.begin());
  return Fallible();
}

CUresult cuMemExportToShareableHandle(void* shared,
                                      CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type,
                                      unsigned long long) {  // NOLINT
  const Memory& memory = MemoryOf(handle);
  if (const CUresult result = Fallible(!memory.imported)) return result;
  if (type != kFabricType) {
    *static_cast<int*>(shared) = dup(memory.fd);
    return CUDA_SUCCESS;
  }
  if (!fs::exists(PathOf("imex"))) return CUDA_ERROR_NOT_PERMITTED;
  memory.name.copy(static_cast<char*>(shared), 63);
  return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle,
                                        void* shared,
                                        CUmemAllocationHandleType type) {
  const bool fabric = type == kFabricType;
  if (fabric && (!fs::exists(PathOf("imex")) ||
                 std::getenv("FAKE_OUTSIDE_IMEX") != nullptr)) {
    return CUDA_ERROR_NOT_PERMITTED;
  }
  const auto fd = static_cast<int>(reinterpret_cast<intptr_t>(shared));
  std::error_code ignored;
  const std::string name =
      fabric ? static_cast<char*>(shared)
             : fs::read_symlink("/proc/self/fd/" + std::to_string(fd), ignored)
                   .filename()
                   .string();
  if (const CUresult result =
          Fallible(name.starts_with(kMemoryPrefix) && IsHeld(PathOf(name)))) {
    return result;
  }
  if (fabric) std::ofstream(PathOf("imex"), std::ios::app) << '.';
  *handle = reinterpret_cast<CUmemGenericAllocationHandle>(new Memory{
      fabric ? OpenLocked(name) : fcntl(fd, F_DUPFD_CLOEXEC, 0), name, true});
  return CUDA_SUCCESS;
}

int ncclGetVersion(int* version) {
  *version = 22809;
  return 0;
}

int ncclMemFree(void* data) {
  const std::lock_guard lock(Self().mutex);
  const auto address = reinterpret_cast<CUdeviceptr>(data);
  Memory* memory = Self().mappings.at(address);
  const size_t bytes = memory->bytes();
  cuMemUnmap(address, bytes);
  cuMemRelease(reinterpret_cast<CUmemGenericAllocationHandle>(memory));
  return cuMemAddressFree(address, bytes);
}

int ncclMemAlloc(void** data, size_t bytes) {
  bytes = (bytes + kGranularity - 1) / kGranularity * kGranularity;
  const ptrdiff_t ordinal =
      context_stack.empty() ? 0
                            : reinterpret_cast<bool*>(context_stack.back()) -
                                  Self().has_context.data();
  Memory* memory =
      ShallFail() ? nullptr : NewMemory(Self().gpus[ordinal], bytes);
  if (memory == nullptr) return 1;
  *data =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memory->fd, 0);
  madvise(*data, bytes, MADV_DONTFORK);
  const std::lock_guard lock(Self().mutex);
  ++memory->references;
  Self().mappings[reinterpret_cast<CUdeviceptr>(*data)] = memory;
  return 0;
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace gpumemd::fake
