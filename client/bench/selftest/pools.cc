// On each device, a writer fills two durable pools: one whose memory the daemon
// allocates, and one that adopts the writer's. A second process reads them,
// lets go of them, and takes them over once the writer has been killed.

#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "client/bench/selftest/checks.h"
#include "client/bench/selftest/data.h"
#include "platform/errors.h"
#include "platform/status_macros.h"
#include "platform/text.h"

namespace gpumemd::selftest {
namespace {

constexpr char kWrite[] = "writing";
constexpr char kRead[] = "reading in another process";
constexpr char kTakeOver[] = "after the writer was killed";
constexpr char kTensor[] = "data";

std::string PoolName(const Settings& settings, int rank, bool adopt) {
  return absl::StrCat(settings.prefix, adopt ? "adopted-" : "granted-", rank);
}

class PoolsTask final : public Task {
 public:
  absl::StatusOr<Json> Answer(Member& member, const Json& request) override {
    const std::string step = request;
    RETURN_IF_ERROR(Do(step, member, /*adopt=*/false));
    // On the host, the daemon allocates either way.
    if (!member.device.is_host()) {
      RETURN_IF_ERROR(Do(step, member, /*adopt=*/true));
    }
    return Json();
  }

 private:
  absl::Status Do(const std::string& step, Member& member, bool adopt) {
    const Settings& settings = member.settings;
    const std::string origin = adopt ? "adopted" : "granted";
    const bench::Pattern contents = Noise(2 * member.rank + adopt);
    PoolOptions options = {.read_only = true};
    if (step != kRead) {
      options = {.durable = true,
                 .adopt = adopt && step == kWrite,
                 .ttl = settings.Ttl(),
                 .room_ahead = 0};
    }
    ASSIGN_OR_RETURN(Pool pool, member.client.OpenPool(
                                    PoolName(settings, member.rank, adopt),
                                    member.device, options));
    if (step == kWrite) {
      ASSIGN_OR_RETURN(const Tensor tensor, pool.GetOrCreateTensor(WordsSpec(
                                                kTensor, settings.bytes)));
      written_.push_back(tensor);
      RETURN_IF_ERROR(Expect(
          tensor, [](uint64_t) { return 0; }, "new " + origin + " memory"));
      return WordsOf(tensor).Fill(contents);
    }
    ASSIGN_OR_RETURN(const Tensor tensor, pool.FindTensor(kTensor));
    RETURN_IF_ERROR(Expect(tensor, contents, origin + " memory"));
    if (step == kRead) return absl::OkStatus();
    const bench::Pattern inverse = [&](uint64_t i) { return ~contents(i); };
    RETURN_IF_ERROR(WordsOf(tensor).Fill(inverse));
    RETURN_IF_ERROR(Expect(tensor, inverse, "rewritten " + origin + " memory"));
    return pool.Delete();
  }

  std::vector<Tensor> written_;  // The writer dies with its leases.
};

}  // namespace

std::unique_ptr<Task> MakePoolsTask() { return std::make_unique<PoolsTask>(); }

std::vector<DurablePool> LeftByPools(const Plan& plan) {
  std::vector<DurablePool> pools;
  for (int rank = 0; rank < std::ssize(plan.devices); ++rank) {
    for (const bool adopt : {false, true}) {
      pools.push_back(
          {PoolName(plan.settings, rank, adopt), plan.DeviceOf(rank)});
    }
  }
  return pools;
}

void CheckPools(const Plan& plan, Report& report) {
  Crew writers(kPools, plan.settings, plan.devices);
  Crew successors(kPools, plan.settings, plan.devices);
  std::vector<absl::Status> outcomes(plan.devices.size());
  const auto ask = [&outcomes](Crew& crew, const char* step) {
    const Crew::Answers answers = crew.AskEach(step);
    for (size_t i = 0; i < answers.size(); ++i) {
      outcomes[i].Update(WithContext(answers[i].status(), step));
    }
  };
  ask(writers, kWrite);
  ask(successors, kRead);
  writers.Kill();
  ask(successors, kTakeOver);
  for (size_t i = 0; i < outcomes.size(); ++i) {
    const Check check = {kPools, plan.devices[i].ToString()};
    if (outcomes[i].ok()) {
      report.Pass(check, FormatBytes(plan.settings.bytes) +
                             " written, read by another process, and kept "
                             "through the writer's SIGKILL");
    } else {
      report.Fail(check, outcomes[i]);
    }
  }
}

}  // namespace gpumemd::selftest
