#include <algorithm>
#include <cstdlib>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/bench/selftest/checks.h"
#include "client/bench/selftest/served_gpus.h"
#include "platform/driver_files.h"
#include "platform/errors.h"
#include "platform/local_device.h"
#include "platform/nccl_library.h"
#include "platform/status_macros.h"

namespace gpumemd::selftest {
namespace {

constexpr char kChoice[] = "CUDA_VISIBLE_DEVICES";
// The first NCCL with NCCL_MULTI_RANK_GPU_ENABLE.
constexpr int kSharesAsPeers = 23003;

class NodeTask final : public Task {
 public:
  absl::StatusOr<Json> Answer(Member& /*member*/,
                              const Json& request) override {
    Json node = {{"gpus", Json::array()},
                 {"served", Json::array()},
                 {"why_none", "CUDA lists none"}};
    if (request.at("host").get<bool>()) return node;
    ASSIGN_OR_RETURN(node["served"], ServedGpus());
    if (!VisibleGpus().ok()) {
      node["why_none"] = MessageOf(VisibleGpus().status());
      return node;
    }
    for (const LocalDevice* gpu : *VisibleGpus()) {
      node["gpus"].push_back(
          {{"uuid", gpu->info().id}, {"model", gpu->info().model}});
    }
    // Without NCCL, the checks that need it fail and say so.
    node["nccl"] = NcclVersion().value_or(0);
    return node;
  }
};

using Uuids = std::vector<std::string>;

Uuids Shown(const Json& node) {
  Uuids shown;
  for (const Json& gpu : node.at("gpus")) shown.push_back(gpu.at("uuid"));
  return shown;
}

Uuids Without(Uuids uuids, const Uuids& others) {
  for (const std::string& other : others) std::erase(uuids, other);
  return uuids;
}

// Unless the user has chosen GPUs, this chooses the daemon's for all later
// processes. CUDA shows no whole GPU to a process that sees a MIG instance.
absl::StatusOr<Json> Survey(const Settings& settings, bool host,
                            bool chosen_by_user) {
  const auto ask = [&] {
    return Crew(kNode, settings, {Device::Host()}).Ask({{"host", host}});
  };
  ASSIGN_OR_RETURN(Json node, ask());
  const Uuids served = node.at("served");
  if (chosen_by_user || served.empty() ||
      std::ranges::is_permutation(served, Shown(node))) {
    return node;
  }
  setenv(kChoice, absl::StrJoin(served, ",").c_str(), /*replace=*/1);
  return ask();
}

// Fails for the daemon's GPUs that CUDA does not show, unless the user's choice
// explains that. Returns whether it did.
bool ReportUntriedGpus(const Json& node, bool chosen_by_user, Report& report) {
  const Uuids served = node.at("served");
  const Uuids shown = Shown(node);
  const Uuids untried = Without(served, shown);
  if (untried.empty() || shown.empty() ||
      (chosen_by_user && Without(shown, served).empty())) {
    return false;
  }
  report.Fail(
      {kNode, "GPUs"},
      absl::UnavailableError(absl::StrFormat(
          "the daemon serves %s, which CUDA does not show; %s",
          absl::StrJoin(untried, ", "),
          chosen_by_user
              ? "CUDA_VISIBLE_DEVICES allows a GPU that is not served, and one "
                "in MIG mode hides all others, so unset it or name only served "
                "GPUs"
              : "see nvidia-smi, and mend or reset what it reports")));
  return true;
}

// Keeps a test of some of the GPUs, or of none, from passing for one of all.
void ReportMissingGpus(int seen, const std::string& why_none, Report& report) {
  const int present = CountGpuFiles();
  if (seen >= present) return;
  if (seen == 0 && !AllGpusAreHidden()) {
    return report.Fail(
        {kNode, "GPUs"},
        absl::UnavailableError("the node has GPUs, but " + why_none));
  }
  report.Skip({kNode, "other GPUs"},
              absl::StrFormat("CUDA shows %d of the node's %d; if "
                              "CUDA_VISIBLE_DEVICES or a scheduler does not "
                              "explain that, see `gpumemctl doctor`",
                              seen, present));
}

void UseGpus(const Json& node, Plan& plan, Report& report) {
  plan.devices.clear();
  for (const Json& gpu : node.at("gpus")) {
    plan.devices.push_back(Device::Gpu(static_cast<int>(plan.devices.size())));
    report.Note(absl::StrFormat("%s is %s, %s.", plan.devices.back().ToString(),
                                gpu.at("model").get<std::string>(),
                                gpu.at("uuid").get<std::string>()));
  }
  plan.nccl_version = node.at("nccl");
  if (plan.ranks <= std::ssize(plan.devices)) return;
  const bool peers = plan.nccl_version >= kSharesAsPeers;
  plan.sharing = peers ? Sharing::kAsPeers : Sharing::kAsNodes;
  report.Note(absl::StrFormat(
      "The %d ranks share %s, %s. The collectives' bandwidths therefore mean "
      "nothing.",
      plan.ranks, plan.devices.size() == 1 ? "one GPU" : "the GPUs",
      peers ? "as peers" : "as separate nodes that talk through sockets"));
}

}  // namespace

std::unique_ptr<Task> MakeNodeTask() { return std::make_unique<NodeTask>(); }

std::optional<Plan> PlanForNode(const Settings& settings, int ranks, bool host,
                                Report& report) {
  const bool chosen_by_user = std::getenv(kChoice) != nullptr;
  const absl::StatusOr<Json> node = Survey(settings, host, chosen_by_user);
  if (!node.ok()) {
    report.Fail({kNode, "daemon and driver"}, node.status());
    return std::nullopt;
  }
  const int gpus = static_cast<int>(node->at("gpus").size());
  Plan plan = {.settings = settings,
               .ranks = ranks > 0 ? ranks : std::max(gpus, 2)};
  const std::string why_none = node->at("why_none");
  if (gpus > 0) {
    UseGpus(*node, plan, report);
  } else {
    report.Note("This tests host memory and Gloo, and no GPU: " +
                (host ? "--host was given" : why_none) + ".");
  }
  report.Set("memory", gpus > 0 ? "gpu" : "host");
  report.Set("gpus", node->at("gpus"));
  report.Set("ranks", plan.ranks);
  report.Set("ranks_share_gpus", plan.sharing != Sharing::kNone);
  report.Set("bytes", settings.bytes);
  if (!host && !ReportUntriedGpus(*node, chosen_by_user, report)) {
    ReportMissingGpus(gpus, why_none, report);
  }
  return plan;
}

}  // namespace gpumemd::selftest
