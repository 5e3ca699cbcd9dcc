#include "platform/text.h"

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <memory>

#include "absl/strings/str_cat.h"
#include "examples/demo/demo.h"
#include "examples/demo/model.h"

namespace demo {

absl::StatusOr<std::string> ReadText(const std::string& path) {
  constexpr size_t kMaxBytes = size_t{64} << 20;
  const auto refuse = [&path](const std::string& why) {
    return absl::InvalidArgumentError(
        absl::StrCat("cannot train on \"", gpumemd::Printable(path),
                     "\": ", why, "; name another text file"));
  };
  const std::unique_ptr<FILE, int (*)(FILE*)> file(
      std::fopen(path.c_str(), "rbe"), std::fclose);
  if (file == nullptr) return refuse(std::strerror(errno));
  std::string text;
  char block[1 << 16];
  while (const size_t size = std::fread(block, 1, sizeof(block), file.get())) {
    if (text.size() >= kMaxBytes) {
      std::puts("The text is long; training on its first 64 MiB.");
      break;
    }
    text.append(block, size);
  }
  if (std::ferror(file.get()) != 0) return refuse(std::strerror(errno));
  if (text.size() <= kContext) {
    return refuse(absl::StrCat("it has ", text.size(),
                               " bytes, and the model needs ", kContext + 1));
  }
  return text;
}

}  // namespace demo
