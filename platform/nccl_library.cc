#include "platform/nccl_library.h"

#include <dlfcn.h>

#include <atomic>
#include <string>

#include "absl/strings/str_format.h"
#include "platform/files.h"
#include "platform/status_macros.h"
#include "platform/text.h"

namespace gpumemd {

absl::StatusOr<void*> NcclLibrary() {
  constexpr char kName[] = "libnccl.so.2";
  static std::atomic<void*> loaded = nullptr;
  if (void* library = loaded.load()) return library;
  void* library = dlopen(kName, RTLD_NOW | RTLD_NOLOAD);
  if (library == nullptr) {
    const std::string path = Environment("GPUMEMD_NCCL_LIBRARY");
    library = dlopen(path.empty() ? kName : path.c_str(), RTLD_NOW);
  }
  if (library == nullptr) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "cannot load NCCL (%s); install it (the libnccl2 package, or "
        "nvidia-nccl from PyPI) and set GPUMEMD_NCCL_LIBRARY to its %s",
        Printable(dlerror()), kName));
  }
  void* first = nullptr;
  return loaded.compare_exchange_strong(first, library) ? library : first;
}

absl::StatusOr<int> NcclVersion() {
  ASSIGN_OR_RETURN(void* library, NcclLibrary());
  const auto get_version =
      reinterpret_cast<int (*)(int*)>(dlsym(library, "ncclGetVersion"));
  int version = 0;
  if (get_version == nullptr || get_version(&version) != 0) {
    return absl::FailedPreconditionError(
        "the library loaded as NCCL is not NCCL; check GPUMEMD_NCCL_LIBRARY");
  }
  return version;
}

}  // namespace gpumemd
