// Feeds the parsers of the configuration, of sizes and of durations.
#include <cstdint>
#include <cstdlib>
#include <string_view>

#include "daemon/config_file.h"
#include "daemon/quantities.h"
#include "platform/errors.h"
#include "platform/text.h"

namespace gpumemd {
namespace {

void Require(bool condition) {
  if (!condition) std::abort();
}

void Fuzz(std::string_view text) {
  const absl::StatusOr<Size> size = ParseSize(text);
  Require(IsPlainText(MessageOf(size.status())));
  if (size.ok()) {
    const absl::StatusOr<Size> again = ParseSize(FormatSize(*size));
    Require(size->fraction <= 1 && again.ok() && again->bytes == size->bytes);
  }

  const absl::StatusOr<absl::Duration> duration = ParseDuration(text);
  Require(IsPlainText(MessageOf(duration.status())));
  Require(!duration.ok() || *duration >= absl::ZeroDuration());

  const absl::StatusOr<Config> config = ParseConfig(text, "/etc/a.toml");
  const std::string error = MessageOf(config.status());
  Require(config.ok()
              ? !FormatConfig(*config).empty()
              : error.starts_with("/etc/a.toml:") && IsPlainText(error));
}

}  // namespace
}  // namespace gpumemd

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  gpumemd::Fuzz({reinterpret_cast<const char*>(data), size});
  return 0;
}
