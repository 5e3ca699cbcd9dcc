// libcuda's and libnccl's memory, as far as gpumemd calls them. New memory
// holds garbage, as CUDA allows. A copy needs the access that a kernel on the
// current GPU would.
#include <cuda.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <mutex>
#include <random>
#include <span>

#include "tests/support/fake_driver/machine.h"
#include "tests/support/fake_driver/process.h"

namespace gpumemd::fake {
namespace {

namespace fs = std::filesystem;

constexpr size_t kGranularity = size_t{2} << 20;
constexpr std::string_view kMemoryPrefix = "nvidia-memory-";
constexpr int kFabricType = 0x8;
constexpr int kRead = CU_MEM_ACCESS_FLAGS_PROT_READ;
constexpr int kWrite = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;

struct Memory {
  int fd = -1;
  std::string name;
  bool imported = false;
  int references = 1;

  int gpu() const { return name[kMemoryPrefix.size()] - '0'; }
  int makers_ordinal() const { return name.back() - '0'; }
  size_t bytes() const { return lseek(fd, 0, SEEK_END); }
};

struct Mapping {
  Memory* memory = nullptr;
  size_t bytes = 0;
  // By GPU. It starts as none, even for the memory's own.
  std::array<int, kMostGpus> access{};
};

struct AddressSpace {
  std::recursive_mutex mutex;
  std::map<CUdeviceptr, Mapping> mappings;
};

AddressSpace& Self() {
  static auto* const space = new AddressSpace;
  return *space;
}

Memory& MemoryOf(CUmemGenericAllocationHandle handle) {
  return *reinterpret_cast<Memory*>(handle);
}

void* Pointer(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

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

Memory* NewMemory(int ordinal, size_t bytes) {
  const char* forced = std::getenv("FAKE_ALLOCATE_ON");
  const int gpu = forced == nullptr ? GpuOf(ordinal) : *forced - '0';
  if (UsedBytes(gpu) + bytes > kGpuBytes) return nullptr;
  std::random_device random;
  std::array<char, 16> program{};
  prctl(PR_GET_NAME, program.data());
  const bool is_anchor = std::string_view(program.data()) == "gpumemd-agent" &&
                         Self().mappings.empty();
  const std::string id = (is_anchor ? "anchor" : "") +
                         std::to_string(random()) + std::to_string(random()) +
                         "-" + std::to_string(ordinal);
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

// Whether the current GPU has `access` to all the GPU memory in the range.
bool Allows(CUdeviceptr address, size_t bytes, int access) {
  const std::lock_guard lock(Self().mutex);
  const int gpu = GpuOf(CurrentOrdinal());
  return std::ranges::all_of(Self().mappings, [&](const auto& entry) {
    const auto& [start, mapping] = entry;
    return start >= address + bytes || start + mapping.bytes <= address ||
           (mapping.access[gpu] & access) == access;
  });
}

CUresult Grant(Mapping& mapping, int ordinal, int access) {
  const int gpu = GpuOf(ordinal);
  if (gpu != mapping.memory->gpu()) {
    if (gpu < 0 || !ArePeers(gpu, mapping.memory->gpu())) {
      return CUDA_ERROR_INVALID_DEVICE;
    }
    if (Is("crowded", gpu)) return CUDA_ERROR_TOO_MANY_PEERS;
  }
  mapping.access[gpu] = access;
  return CUDA_SUCCESS;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

CUresult cuMemHostRegister(void*, size_t, unsigned) {
  const fs::path stall = PathOf("stall");
  if (fs::exists(stall)) std::ofstream(stall, std::ios::app) << '.';
  while (fs::exists(stall)) usleep(1000);
  return InContext();
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes,
                         CUstream stream) {
  if (const CUresult result = OnStream(stream)) return result;
  if (!Allows(to, bytes, kWrite)) return CUDA_ERROR_ILLEGAL_ADDRESS;
  std::memset(Pointer(to), value, bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes,
                       CUstream stream) {
  if (const CUresult result = OnStream(stream)) return result;
  if ((!Allows(to, bytes, kWrite) || !Allows(from, bytes, kRead)) &&
      !Exists("bounce")) {
    return CUDA_ERROR_ILLEGAL_ADDRESS;
  }
  std::memcpy(Pointer(to), Pointer(from), bytes);
  return CUDA_SUCCESS;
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
  Self().mappings[address] = {&memory, bytes};
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t bytes,
                        const CUmemAccessDesc* accesses, size_t count) {
  const std::lock_guard lock(Self().mutex);
  const auto found = Self().mappings.find(address);
  if (const CUresult result = Fallible(found != Self().mappings.end() &&
                                       found->second.bytes == bytes)) {
    return result;
  }
  Mapping changed = found->second;
  for (const CUmemAccessDesc& access : std::span(accesses, count)) {
    const CUresult result = Grant(changed, access.location.id, access.flags);
    if (result != CUDA_SUCCESS) return result;
  }
  found->second = changed;
  const bool writable = std::ranges::count(changed.access, kWrite) > 0;
  mprotect(Pointer(address), bytes, PROT_READ | (writable ? PROT_WRITE : 0));
  return CUDA_SUCCESS;
}

CUresult cuMemGetAccess(unsigned long long* flags,  // NOLINT
                        const CUmemLocation* location, CUdeviceptr address) {
  const std::lock_guard lock(Self().mutex);
  const int gpu = GpuOf(location->id);
  for (const auto& [start, mapping] : Self().mappings) {
    if (gpu < 0 || address - start >= mapping.bytes) continue;
    *flags = mapping.access[gpu];
    return Fallible();
  }
  return CUDA_ERROR_INVALID_VALUE;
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
      reinterpret_cast<CUmemGenericAllocationHandle>(mapping.mapped().memory));
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle* handle,
                                     void* data) {
  if (ShallFail()) return CUDA_ERROR_UNKNOWN;
  const std::lock_guard lock(Self().mutex);
  Memory* memory =
      Self().mappings.at(reinterpret_cast<CUdeviceptr>(data)).memory;
  ++memory->references;
  *handle = reinterpret_cast<CUmemGenericAllocationHandle>(memory);
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute,
                               CUdeviceptr address) {
  const std::lock_guard lock(Self().mutex);
  const Mapping& mapping = Self().mappings.at(address);
  if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) {
    *static_cast<int*>(value) = OrdinalOf(mapping.memory->gpu());
  } else {
    *static_cast<size_t*>(value) = mapping.bytes;
  }
  return Fallible();
}

// CUDA does not say whose ordinal an imported handle has, so this gives the one
// that is of least use to the importer.
CUresult cuMemGetAllocationPropertiesFromHandle(
    CUmemAllocationProp* properties, CUmemGenericAllocationHandle handle) {
  properties->location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties->location.id = MemoryOf(handle).makers_ordinal();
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
  Memory* memory = Self().mappings.at(address).memory;
  const size_t bytes = memory->bytes();
  cuMemUnmap(address, bytes);
  cuMemRelease(reinterpret_cast<CUmemGenericAllocationHandle>(memory));
  return cuMemAddressFree(address, bytes);
}

int ncclMemAlloc(void** data, size_t bytes) {
  bytes = (bytes + kGranularity - 1) / kGranularity * kGranularity;
  const int ordinal = std::max(CurrentOrdinal(), 0);
  Memory* memory = ShallFail() ? nullptr : NewMemory(ordinal, bytes);
  if (memory == nullptr) return 1;
  *data =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memory->fd, 0);
  madvise(*data, bytes, MADV_DONTFORK);
  const std::lock_guard lock(Self().mutex);
  ++memory->references;
  Mapping& mapping = Self().mappings[reinterpret_cast<CUdeviceptr>(*data)];
  mapping = {memory, bytes};
  for (int peer = 0; peer < VisibleCount(); ++peer)
    Grant(mapping, peer, kWrite);
  return 0;
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace gpumemd::fake
