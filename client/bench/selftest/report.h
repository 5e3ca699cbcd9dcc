#ifndef GPUMEMD_CLIENT_BENCH_SELFTEST_REPORT_H_
#define GPUMEMD_CLIENT_BENCH_SELFTEST_REPORT_H_

#include <string>

#include "absl/status/status.h"
#include "absl/time/clock.h"
#include "client/bench/selftest/plan.h"

namespace gpumemd::selftest {

// One line of the report, such as {"copies", "cuda:0 to cuda:1"}.
struct Check {
  std::string group;
  std::string subject;
};

// Prints each result as it comes, or all of them at the end as JSON. Results
// of checks that an interruption cut short are dropped.
class Report {
 public:
  explicit Report(bool json) : json_(json) {}

  // A fact about the node, for JSON alone.
  void Set(const std::string& key, Json value) { all_[key] = std::move(value); }
  // A sentence that the reader needs in order to judge the results.
  void Note(const std::string& text);

  // `figures` holds what `detail` says, for programs.
  void Pass(const Check& check, const std::string& detail,
            const Json& figures = Json::object());
  void Skip(const Check& check, const std::string& reason,
            const Json& figures = Json::object());
  void Fail(const Check& check, const absl::Status& failure,
            const Json& figures = Json::object());

  // Prints the rest, and returns the exit code.
  int Finish();

 private:
  void Add(const char* result, const Check& check, const std::string& detail,
           const Json& figures);
  int Count(const char* result) const;

  const bool json_;
  const absl::Time start_ = absl::Now();
  Json all_ = {{"version", 1}, {"notes", Json::array()}};
  Json checks_ = Json::array();
};

}  // namespace gpumemd::selftest

#endif  // GPUMEMD_CLIENT_BENCH_SELFTEST_REPORT_H_
