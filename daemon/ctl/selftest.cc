#include "daemon/ctl/selftest.h"

#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "daemon/quantities.h"
#include "platform/status_macros.h"

namespace gpumemd {

void DeclareSelfTest(CLI::App& command, SelfTestOptions& options) {
  command.add_option("--only", options.only, "Run only these checks")
      ->delimiter(',')
      ->check(CLI::IsMember({"pools", "copies", "collectives", "job"}));
  command.add_option("--size", options.size, "The size of each buffer")
      ->capture_default_str();
  command
      .add_option("--timeout", options.timeout,
                  "How long each step of a check may take")
      ->capture_default_str();
  command
      .add_option("--ranks", options.ranks,
                  "By default one for each GPU, and at least two")
      ->check(CLI::Range(2, 32).description(""));
  command.add_flag("--host", options.host, "Use host memory and Gloo");
}

absl::StatusOr<std::vector<std::string>> SelfTestArguments(
    const SelfTestOptions& options) {
  ASSIGN_OR_RETURN(const Size size, ParseSize(options.size));
  if (size.bytes < (uint64_t{64} << 10) || size.bytes > (uint64_t{64} << 30)) {
    return absl::InvalidArgumentError("give a --size from 64KiB to 64GiB");
  }
  ASSIGN_OR_RETURN(const absl::Duration limit, ParseDuration(options.timeout));
  if (limit < absl::Seconds(1) || limit > absl::Hours(1)) {
    return absl::InvalidArgumentError("give a --timeout from 1s to 1h");
  }
  std::vector<std::string> words = {
      "--selftest", absl::StrCat("--bytes=", size.bytes),
      absl::StrCat("--milliseconds=", absl::ToInt64Milliseconds(limit)),
      absl::StrCat("--ranks=", options.ranks)};
  for (const std::string& check : options.only) {
    words.push_back("--only=" + check);
  }
  if (options.host) words.emplace_back("--host");
  return words;
}

}  // namespace gpumemd
