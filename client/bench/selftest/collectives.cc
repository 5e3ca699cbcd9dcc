// The ranks run the benchmark's sweep at one size, for each collective that
// training uses and each kind of buffer.

#include <optional>

#include "absl/strings/str_format.h"
#include "client/bench/bench.h"
#include "client/bench/selftest/checks.h"
#include "client/bench/selftest/path_verdict.h"
#include "platform/errors.h"
#include "platform/status_macros.h"

namespace gpumemd::selftest {
namespace {

constexpr char kPlain[] = "plain";
constexpr char kRegistered[] = "registered";
constexpr char kSymmetric[] = "symmetric";

// The first NCCL whose log can be redirected.
constexpr int kShowsPaths = 22400;

Json ToJson(const std::optional<BufferReport>& report) {
  const BufferReport seen =
      report.value_or(BufferReport{.reason = "the buffer has no report"});
  return {{"kind", seen.kind}, {"path", seen.path}, {"reason", seen.reason}};
}

BufferReport FromJson(const Json& report) {
  return {.kind = report.at("kind"),
          .path = report.at("path"),
          .reason = report.at("reason")};
}

class CollectivesTask final : public Task {
 public:
  absl::StatusOr<Json> Answer(Member& member, const Json& request) override {
    if (!group_) {
      ASSIGN_OR_RETURN(group_, member.Join());
    }
    const bench::Options options = {.min_bytes = member.settings.bytes,
                                    .max_bytes = member.settings.bytes,
                                    .iterations = 10,
                                    .warmups = 2,
                                    .collective = request.at("collective"),
                                    .pool_prefix = member.settings.prefix};
    const absl::StatusOr<bench::Sweep> sweep =
        bench::RunSweep(*group_, options, request.at("buffers"));
    if (request.at("buffers") == kSymmetric &&
        absl::IsUnimplemented(sweep.status())) {
      return Json{{"unsupported", MessageOf(sweep.status())}};
    }
    RETURN_IF_ERROR(sweep.status());
    if (const uint64_t wrong = bench::WrongIn(*sweep); wrong > 0) {
      return absl::DataLossError(absl::StrFormat(
          "%d elements are wrong in the results of all ranks", wrong));
    }
    const bench::Row& row = sweep->rows.front();
    // Registration helps more collectives out of place than in place.
    const bench::Timing timing = row.out_of_place.value_or(bench::Timing());
    return Json{{"backend", group_->backend()},
                {"algbw", timing.algorithm_bandwidth},
                {"busbw", timing.bus_bandwidth},
                {"earlier", ToJson(sweep->earlier_report)},
                {"last", ToJson(sweep->report)}};
  }

 private:
  std::optional<Communicator> group_;
};

void Judge(const Check& check, const std::string& buffers, const Plan& plan,
           const std::vector<Json>& answers, Report& report) {
  const Json& first = answers.front();
  if (first.contains("unsupported")) {
    return report.Skip(check, first.at("unsupported"));
  }
  Json figures = {{"backend", first.at("backend")},
                  {"algbw", first.at("algbw")},
                  {"busbw", first.at("busbw")}};
  std::string detail =
      absl::StrFormat("busbw %.1f GB/s on %s", first.at("busbw").get<double>(),
                      first.at("backend").get<std::string>());
  if (buffers == kPlain) return report.Pass(check, detail, figures);
  std::vector<std::vector<BufferReport>> ranks;
  for (const Json& answer : answers) {
    ranks.push_back(
        {FromJson(answer.at("earlier")), FromJson(answer.at("last"))});
    figures["paths"].push_back(bench::NameOf(ranks.back().back().path));
  }
  detail += ", path " + figures["paths"].front().get<std::string>();
  // Neither Gloo nor NCCL's sockets can use a registration.
  const bool observable = !plan.devices.front().is_host() &&
                          plan.sharing != Sharing::kAsNodes &&
                          plan.nccl_version >= kShowsPaths;
  const PathVerdict verdict =
      JudgePaths(ranks, buffers == kSymmetric, observable);
  if (verdict.result == PathVerdict::kPassed) {
    return report.Pass(check, detail, figures);
  }
  detail = absl::StrFormat("%s (right results, %s)", verdict.reason, detail);
  if (verdict.result == PathVerdict::kSkipped) {
    return report.Skip(check, detail, figures);
  }
  report.Fail(check, absl::InternalError(detail), figures);
}

}  // namespace

std::unique_ptr<Task> MakeCollectivesTask() {
  return std::make_unique<CollectivesTask>();
}

void CheckCollectives(const Plan& plan, Report& report) {
  // Forming a group takes seconds, so one serves until it fails.
  Crew crew(kCollectives, plan);
  for (const std::string buffers : {kPlain, kRegistered, kSymmetric}) {
    const int earlier_hangs = crew.hangs();
    for (const char* name : {"all_reduce", "all_gather", "reduce_scatter"}) {
      const Check check = {kCollectives, buffers + " " + name};
      if (buffers == kSymmetric && plan.sharing == Sharing::kAsNodes) {
        report.Skip(check,
                    "ranks that share a GPU need NCCL 2.30.3 or later for it");
      } else if (crew.hangs() > earlier_hangs) {
        report.Skip(check, "an earlier collective on such buffers hung");
      } else if (const auto answers =
                     crew.AskAll({{"buffers", buffers}, {"collective", name}});
                 answers.ok()) {
        Judge(check, buffers, plan, *answers, report);
      } else {
        report.Fail(check, answers.status());
      }
    }
  }
}

}  // namespace gpumemd::selftest
