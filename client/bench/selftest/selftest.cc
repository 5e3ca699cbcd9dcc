#include "client/bench/selftest/selftest.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <cstdlib>
#include <set>
#include <string_view>

#include "client/bench/processes.h"
#include "client/bench/selftest/checks.h"
#include "platform/text.h"

namespace gpumemd::selftest {
namespace {

constexpr char kSupervisorFlag[] = "--selftest";

struct Stage {
  const char* name;
  std::unique_ptr<Task> (*make_task)();
  // Null for the two that always run.
  void (*check)(const Plan&, Report&) = nullptr;
};

constexpr auto kStages = std::to_array<Stage>({
    {kNode, MakeNodeTask},
    {kPools, MakePoolsTask, CheckPools},
    {kCopies, MakeCopiesTask, CheckCopies},
    {kCollectives, MakeCollectivesTask, CheckCollectives},
    {kJob, MakeJobTask, CheckJob},
    {kCleanup, MakeCleanupTask},
});

// gpumemctl has the user's command line, and has checked these values.
int Supervise(int argc, char** argv) {
  Settings settings = {.prefix =
                           "selftest-" + RandomToken().substr(0, 16) + "-"};
  int64_t milliseconds = 0;
  int ranks = 0;
  std::set<std::string> only;
  bool host = false;
  bool json = false;
  CLI::App app("Run this as `gpumemctl selftest`.");
  app.add_flag(kSupervisorFlag);
  app.add_option("--bytes", settings.bytes)->required();
  app.add_option("--milliseconds", milliseconds)->required();
  app.add_option("--ranks", ranks);
  app.add_option("--only", only);
  app.add_flag("--host", host);
  app.add_flag("--json", json);
  CLI11_PARSE(app, argc, argv);
  settings.timeout = absl::Milliseconds(milliseconds);

  bench::CatchInterrupts();
  Report report(json);
  if (const auto plan = PlanForNode(settings, ranks, host, report)) {
    for (const Stage& stage : kStages) {
      const bool wanted = only.empty() || only.contains(stage.name);
      if (wanted && stage.check != nullptr) stage.check(*plan, report);
    }
    CleanUp(*plan, report);
  }
  return report.Finish();
}

}  // namespace

std::optional<int> RunIfAsked(int argc, char** argv) {
  const std::vector<std::string_view> words(argv, argv + argc);
  if (std::ranges::count(words, kSupervisorFlag) > 0) {
    return Supervise(argc, argv);
  }
  if (words.size() != 3 || words[1] != kMemberFlag) return std::nullopt;
  for (const Stage& stage : kStages) {
    if (words[2] == stage.name) Serve(*stage.make_task());
  }
  return EXIT_FAILURE;
}

}  // namespace gpumemd::selftest
