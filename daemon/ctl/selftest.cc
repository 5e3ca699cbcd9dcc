#include "daemon/ctl/selftest.h"

#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "daemon/quantities.h"
#include "platform/status_macros.h"

namespace gpumemd {

namespace {

absl::StatusOr<uint64_t> BufferBytes(const std::string& text) {
  ASSIGN_OR_RETURN(const Size size, ParseSize(text));
  if (size.bytes < (uint64_t{64} << 10) || size.bytes > (uint64_t{64} << 30)) {
    return absl::InvalidArgumentError("give a size from 64KiB to 64GiB");
  }
  return size.bytes;
}

absl::StatusOr<absl::Duration> TimeLimit(const std::string& text) {
  ASSIGN_OR_RETURN(const absl::Duration limit, ParseDuration(text));
  if (limit < absl::Seconds(1) || limit > absl::Hours(1)) {
    return absl::InvalidArgumentError("give a time from 1s to 1h");
  }
  return limit;
}

// Makes a value that `parse` refuses an error of the command line.
template <typename Parse>
auto Accepted(Parse parse) {
  return [parse](const std::string& text) {
    return std::string(parse(text).status().message());
  };
}

}  // namespace

void DeclareSelfTest(CLI::App& command, SelfTestOptions& options) {
  command.add_option("--only", options.only, "Run only these checks")
      ->delimiter(',')
      ->check(CLI::IsMember({"pools", "copies", "collectives", "job"}));
  command.add_option("--size", options.size, "The size of each buffer")
      ->capture_default_str()
      ->check(Accepted(BufferBytes));
  command
      .add_option("--timeout", options.timeout,
                  "How long each step of a check may take")
      ->capture_default_str()
      ->check(Accepted(TimeLimit));
  command
      .add_option("--ranks", options.ranks,
                  "By default one for each GPU, and at least two")
      ->check(CLI::Range(2, 32).description(""));
  command.add_flag("--host", options.host, "Use host memory and Gloo");
}

absl::StatusOr<std::vector<std::string>> SelfTestArguments(
    const SelfTestOptions& options) {
  ASSIGN_OR_RETURN(const uint64_t bytes, BufferBytes(options.size));
  ASSIGN_OR_RETURN(const absl::Duration limit, TimeLimit(options.timeout));
  std::vector<std::string> words = {
      "--selftest", absl::StrCat("--bytes=", bytes),
      absl::StrCat("--milliseconds=", absl::ToInt64Milliseconds(limit)),
      absl::StrCat("--ranks=", options.ranks)};
  for (const std::string& check : options.only) {
    words.push_back("--only=" + check);
  }
  if (options.host) words.emplace_back("--host");
  return words;
}

}  // namespace gpumemd
