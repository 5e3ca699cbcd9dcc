#include <algorithm>
#include <cstdlib>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "client/bench/selftest/checks.h"
#include "platform/directory.h"
#include "platform/errors.h"
#include "platform/files.h"
#include "platform/local_device.h"
#include "platform/nccl_library.h"

namespace gpumemd::selftest {
namespace {

// The first NCCL with NCCL_MULTI_RANK_GPU_ENABLE.
constexpr int kSharesAsPeers = 23003;

class NodeTask final : public Task {
 public:
  absl::StatusOr<Json> Answer(Member& /*member*/,
                              const Json& request) override {
    Json node = {{"gpus", Json::array()}, {"why_none", "CUDA lists none"}};
    if (request.at("host").get<bool>()) return node;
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

// By the driver's files, which also show the GPUs that CUDA cannot use.
int GpusOfNode() {
  const std::filesystem::path prefix = DriverFilePrefix();
  const std::string start = prefix.filename();
  return static_cast<int>(std::ranges::count_if(
      ListDirectory(prefix.parent_path()), [&](const std::string& name) {
        return name.starts_with(start) &&
               absl::ascii_isdigit(name[start.size()]);
      }));
}

// Keeps a test of some of the GPUs, or of none, from passing for one of all.
void ReportMissingGpus(int seen, const std::string& why_none, Report& report) {
  const int present = GpusOfNode();
  if (seen >= present) return;
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  const bool all_hidden =
      visible != nullptr && (*visible == '\0' || *visible == '-');
  if (seen == 0 && !all_hidden) {
    return report.Fail(
        {kNode, "GPUs"},
        absl::UnavailableError("the node has GPUs, but " + why_none));
  }
  report.Skip({kNode, "other GPUs"},
              absl::StrFormat("CUDA shows %d of the node's %d; if "
                              "CUDA_VISIBLE_DEVICES or a scheduler does not "
                              "explain that, see nvidia-smi",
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
  if (plan.ranks <= std::ssize(plan.devices)) return;
  const bool peers = node.at("nccl").get<int>() >= kSharesAsPeers;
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
  const absl::StatusOr<Json> node =
      Crew(kNode, settings, {Device::Host()}).Ask({{"host", host}});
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
  if (!host) ReportMissingGpus(gpus, why_none, report);
  return plan;
}

}  // namespace gpumemd::selftest
