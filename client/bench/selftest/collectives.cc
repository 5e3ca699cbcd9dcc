// The ranks run the benchmark's sweep at one size, for each collective that
// training uses and each kind of buffer.

#include <optional>

#include "absl/strings/str_format.h"
#include "client/bench/bench.h"
#include "client/bench/selftest/checks.h"
#include "platform/errors.h"
#include "platform/status_macros.h"

namespace gpumemd::selftest {
namespace {

constexpr char kPlain[] = "plain";
constexpr char kRegistered[] = "registered";
constexpr char kSymmetric[] = "symmetric";

// Whether NCCL did what such buffers are for. It gives right results also when
// it makes no use of them.
bool TookItsPath(const bench::Sweep& sweep) {
  if (sweep.buffers == kPlain) return true;
  return sweep.report && sweep.report->path >= (sweep.buffers == kSymmetric
                                                    ? BufferPath::kSymmetric
                                                    : BufferPath::kNetwork);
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
    const BufferReport seen = sweep->report.value_or(BufferReport());
    return Json{
        {"took_its_path", TookItsPath(*sweep)}, {"backend", group_->backend()},
        {"algbw", timing.algorithm_bandwidth},  {"busbw", timing.bus_bandwidth},
        {"path", bench::NameOf(seen.path)},     {"reason", seen.reason}};
  }

 private:
  std::optional<Communicator> group_;
};

// Rank 0 decides, since NCCL logs symmetric kernels only there.
void Judge(const Check& check, bool plain, const std::vector<Json>& answers,
           Report& report) {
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
  if (plain) return report.Pass(check, detail, figures);
  for (const Json& answer : answers) {
    figures["paths"].push_back(answer.at("path"));
  }
  detail += ", path " + first.at("path").get<std::string>();
  if (first.at("took_its_path").get<bool>()) {
    return report.Pass(check, detail, figures);
  }
  report.Skip(check,
              absl::StrFormat("%s (right results, %s)",
                              first.at("reason").get<std::string>(), detail),
              figures);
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
        Judge(check, buffers == kPlain, *answers, report);
      } else {
        report.Fail(check, answers.status());
      }
    }
  }
}

}  // namespace gpumemd::selftest
