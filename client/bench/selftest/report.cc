#include "client/bench/selftest/report.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "absl/strings/str_format.h"
#include "client/bench/processes.h"
#include "platform/errors.h"
#include "platform/text.h"

namespace gpumemd::selftest {
namespace {

constexpr char kPassed[] = "passed";
constexpr char kSkipped[] = "skipped";
constexpr char kFailed[] = "failed";

void PrintLine(const std::string& line) {
  std::puts(Printable(line).c_str());
  std::fflush(stdout);
}

}  // namespace

void Report::Note(const std::string& text) {
  all_["notes"].push_back(text);
  if (!json_) PrintLine(text);
}

void Report::Pass(const Check& check, const std::string& detail,
                  const Json& figures) {
  Add(kPassed, check, detail, figures);
}

void Report::Skip(const Check& check, const std::string& reason,
                  const Json& figures) {
  Add(kSkipped, check, reason, figures);
}

void Report::Fail(const Check& check, const absl::Status& failure,
                  const Json& figures) {
  Add(kFailed, check, MessageOf(failure), figures);
}

void Report::Add(const char* result, const Check& check,
                 const std::string& detail, const Json& figures) {
  if (bench::IsCancelled()) return;
  Json entry = {{"check", check.group},
                {"subject", check.subject},
                {"result", result},
                {"detail", detail}};
  entry.update(figures);
  checks_.push_back(entry);
  if (json_) return;
  if (checks_.size() == 1) PrintLine("");
  PrintLine(absl::StrFormat("%-7s  %-11s  %-25s  %s",
                            entry["result"] == kFailed ? "FAILED" : result,
                            check.group, check.subject, detail));
}

int Report::Count(const char* result) const {
  return static_cast<int>(std::count_if(
      checks_.begin(), checks_.end(),
      [&](const Json& entry) { return entry.at("result") == result; }));
}

int Report::Finish() {
  const int signal = bench::Interruption();
  const double seconds = absl::ToDoubleSeconds(absl::Now() - start_);
  if (json_) {
    Set("checks", checks_);
    for (const char* result : {kPassed, kSkipped, kFailed}) {
      Set(result, Count(result));
    }
    Set("interrupted", signal != 0);
    Set("seconds", seconds);
    std::puts(all_.dump(2, ' ', false, Json::error_handler_t::replace).c_str());
  } else {
    PrintLine("");
    PrintLine(absl::StrFormat("%s%d passed, %d skipped, %d failed in %.0f s.",
                              signal != 0 ? "Interrupted: " : "",
                              Count(kPassed), Count(kSkipped), Count(kFailed),
                              seconds));
  }
  const bool written = std::fflush(stdout) == 0 && std::ferror(stdout) == 0;
  if (signal != 0) return 128 + signal;
  if (!written) {
    std::fputs("gpumemctl selftest: cannot write to standard output\n", stderr);
  }
  return written && Count(kFailed) == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}

}  // namespace gpumemd::selftest
