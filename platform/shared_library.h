#ifndef GPUMEMD_PLATFORM_SHARED_LIBRARY_H_
#define GPUMEMD_PLATFORM_SHARED_LIBRARY_H_

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace gpumemd {

// An optional library, loaded at run time. It stays for the life of the
// process.
class SharedLibrary {
 public:
  struct Wanted {
    std::string product;  // Completes "cannot use ...".
    std::string remedy;
    const char* variable;  // It may give the library's path.
    std::vector<std::string> names;
    // Other libraries that serve if the process has loaded them.
    std::vector<std::string> carriers;
    const char* probe;  // A function that the right library has.
  };

  // The process's own copy if it has one, else the variable's, else the first
  // of `names` that is installed.
  static absl::StatusOr<SharedLibrary> Open(Wanted wanted);

  const std::string& name() const { return name_; }

  template <typename Function>
  absl::Status Find(const std::string& symbol, Function*& function) const {
    function = reinterpret_cast<Function*>(Address(symbol));
    return function != nullptr ? absl::OkStatus()
                               : Unusable("it lacks " + symbol);
  }

 private:
  SharedLibrary() = default;

  bool Try(const std::string& name, int flags);
  void* Address(const std::string& symbol) const;
  absl::Status Unusable(std::string_view cause) const;

  Wanted wanted_;
  std::string name_;
  void* handle_ = nullptr;
};

}  // namespace gpumemd

#endif  // GPUMEMD_PLATFORM_SHARED_LIBRARY_H_
