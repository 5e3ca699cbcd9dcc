#include <algorithm>
#include <cstdlib>
#include <memory>

#include "absl/strings/str_cat.h"
#include "client/worker/backend/backend.h"

namespace gpumemd {
namespace {

class HostBackend final : public Backend {
 public:
  const kernels::Kernels& kernels() const override { return *kernels_; }

  absl::StatusOr<Scratch> Allocate(uint64_t bytes) override {
    Scratch memory(static_cast<char*>(std::malloc(bytes + 1)), std::free);
    if (memory == nullptr) {
      return absl::ResourceExhaustedError(absl::StrCat(
          "the host has no room for ", bytes, " bytes; free some memory"));
    }
    return memory;
  }

  absl::Status Zero(void* memory, uint64_t bytes, Stream) override {
    std::fill_n(static_cast<char*>(memory), bytes, 0);
    return absl::OkStatus();
  }

  absl::Status Upload(void* destination,
                      std::initializer_list<std::string_view> pieces,
                      Stream) override {
    auto* at = static_cast<char*>(destination);
    for (const std::string_view piece : pieces) {
      at = std::copy(piece.begin(), piece.end(), at);
    }
    return absl::OkStatus();
  }

  absl::Status Write(void* destination, std::string_view bytes,
                     Stream stream) override {
    return Upload(destination, {bytes}, stream);
  }

  absl::Status Copy(void* destination, const void* source, uint64_t bytes,
                    Stream stream) override {
    return Read(destination, source, bytes, stream);
  }

  absl::Status Read(void* destination, const void* source, uint64_t bytes,
                    Stream stream) override {
    return Write(destination, {static_cast<const char*>(source), bytes},
                 stream);
  }

  absl::Status Synchronize(Stream) override { return absl::OkStatus(); }

 private:
  std::unique_ptr<kernels::Kernels> kernels_ = kernels::MakeCpuKernels();
};

}  // namespace

std::unique_ptr<Backend> MakeHostBackend() {
  return std::make_unique<HostBackend>();
}

}  // namespace gpumemd
