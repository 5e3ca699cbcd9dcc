#include "client/worker/collectives/group.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <map>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "platform/files.h"
#include "platform/status_macros.h"

namespace gpumemd {
namespace {

// The boot id tells apart machines of one name. Containers that have their own
// network are nodes of their own, since they share no sockets.
std::string NodeIdentity() {
  return absl::StrCat(HostName(), " ",
                      ReadFile("/proc/sys/kernel/random/boot_id").value_or(""),
                      ReadLink("/proc/thread-self/ns/net"));
}

}  // namespace

std::string HostName() {
  std::array<char, 256> name = {};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

absl::StatusOr<Collectives*> Group::On(Device device) {
  if (device.is_host()) return host_.get();
  if (gpu_ == nullptr) {
    RETURN_IF_ERROR(status());
    ASSIGN_OR_RETURN(gpu_, BindGpu(device.ordinal()));
    gpu_->set_host(host_.get());
    ordinal_ = device.ordinal();
  }
  if (ordinal_ == device.ordinal()) return gpu_.get();
  return absl::InvalidArgumentError(absl::StrCat(
      "the communicator is bound to cuda:", ordinal_, " and cannot use ",
      device.ToString(), "; keep a rank's tensors on one GPU"));
}

absl::StatusOr<Placement> Group::placement() {
  if (placement_) return *placement_;
  ASSIGN_OR_RETURN(const auto nodes, host_->AllGatherBytes(NodeIdentity()));
  const std::string& own = nodes[host_->rank()];
  std::map<std::string, int> numbers;
  for (const std::string& node : nodes) numbers.emplace(node, numbers.size());
  return placement_.emplace(
      Placement{.intra_rank = static_cast<int>(std::count(
                    nodes.begin(), nodes.begin() + host_->rank(), own)),
                .intra_size = static_cast<int>(std::ranges::count(nodes, own)),
                .inter_rank = numbers[own],
                .inter_size = static_cast<int>(numbers.size())});
}

absl::Status Group::status() const {
  if (gpu_ != nullptr) RETURN_IF_ERROR(gpu_->status());
  return host_->status();
}

absl::StatusOr<std::shared_ptr<Group>> Group::Split(int32_t color,
                                                    int32_t key) {
  RETURN_IF_ERROR(status());
  std::vector<int32_t> colors(host_->size());
  std::vector<int32_t> keys(host_->size());
  constexpr auto kGather = Collective::Kind::kAllGather;
  RETURN_IF_ERROR(host_->Run({kGather, &color, colors.data(), 4}, nullptr));
  RETURN_IF_ERROR(host_->Run({kGather, &key, keys.data(), 4}, nullptr));
  std::vector<int> members;
  for (int rank = 0; rank < host_->size(); ++rank) {
    if (color < 0 ? rank == host_->rank() : colors[rank] == color) {
      members.push_back(rank);
    }
  }
  std::ranges::stable_sort(members, {}, [&](int rank) { return keys[rank]; });
  return Divide(colors, keys, members);
}

void Group::Close() {
  // The host's comes second: it waits for the peers to get this far.
  if (gpu_ != nullptr) gpu_->Drain();
  host_->Drain();
  Abort();
}

void Group::Abort() {
  if (gpu_ != nullptr) gpu_->Shut();
  host_->Shut();
}

}  // namespace gpumemd
