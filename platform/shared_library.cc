#include "platform/shared_library.h"

#include <dlfcn.h>

#include <utility>

#include "absl/strings/str_format.h"
#include "platform/files.h"
#include "platform/text.h"

namespace gpumemd {

absl::StatusOr<SharedLibrary> SharedLibrary::Open(Wanted wanted) {
  SharedLibrary library;
  library.wanted_ = std::move(wanted);
  const Wanted& of = library.wanted_;
  for (const auto* names : {&of.carriers, &of.names}) {
    for (const std::string& name : *names) {
      if (library.Try(name, RTLD_NOLOAD)) return library;
    }
  }
  const std::string path = Environment(of.variable);
  for (const std::string& name : path.empty() ? of.names : std::vector{path}) {
    if (library.Try(name, 0)) return library;
  }
  return library.Unusable(dlerror());
}

bool SharedLibrary::Try(const std::string& name, int flags) {
  name_ = name;
  handle_ = dlopen(name.c_str(), RTLD_NOW | flags);
  return handle_ != nullptr && Address(wanted_.probe) != nullptr;
}

void* SharedLibrary::Address(const std::string& symbol) const {
  return dlsym(handle_, symbol.c_str());
}

absl::Status SharedLibrary::Unusable(std::string_view cause) const {
  return absl::FailedPreconditionError(absl::StrFormat(
      "cannot use %s (%s); %s, and if it is not found set %s to its %s",
      wanted_.product, Printable(cause), wanted_.remedy, wanted_.variable,
      wanted_.names.front()));
}

}  // namespace gpumemd
