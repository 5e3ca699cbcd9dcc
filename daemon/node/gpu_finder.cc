#include "daemon/node/gpu_finder.h"

#include <algorithm>

#include "absl/strings/str_format.h"

namespace gpumemd {
namespace {

constexpr absl::Duration kFirstPause = absl::Milliseconds(250);
constexpr absl::Duration kLongestPause = absl::Seconds(10);

}  // namespace

GpuFinder::GpuFinder(Node& node, FaultMarker& fault_marker)
    : node_(node),
      fault_marker_(fault_marker),
      thread_([this](const std::stop_token& stop) { Run(stop); }) {}

void GpuFinder::Run(const std::stop_token& stop) {
  Node::Lock lock = node_.Acquire();
  for (absl::Duration pause = kFirstPause; !node_.serves_gpus();
       pause = std::min(2 * pause, kLongestPause)) {
    const absl::Time next =
        node_.ready() ? absl::InfiniteFuture() : absl::Now() + pause;
    if (!node_.AwaitTurnToSearch(lock, next)) return;
    GpuSearch search = Unlocked(lock, [&] { return FindGpus(stop); });
    if (!node_.CheckRunning().ok()) return;
    const size_t count = search.backends.size();
    for (const std::unique_ptr<Backend>& backend : search.backends) {
      fault_marker_.Watch(*backend);
    }
    node_.FinishSearch(std::move(search));
    if (count == 0) continue;
    node_.events().Add(LogLevel::kInfo, "GPUS_FOUND", "",
                       absl::StrFormat("the daemon serves %d GPU(s)", count));
  }
}

}  // namespace gpumemd
