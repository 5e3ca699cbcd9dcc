#include "client/worker/resume/standby_view.h"

#include <span>
#include <utility>

#include "client/worker/resume/job_pools.h"
#include "platform/status_macros.h"

namespace gpumemd::resume {

StandbyView::StandbyView(Client client, std::string pool, Device device)
    : client_(std::move(client)), name_(std::move(pool)), device_(device) {
  thread_.Post([this] {
    // A standby that finds no writer has gone on by the first turn.
    while (!stopping_.WaitForNotificationWithTimeout(absl::Milliseconds(250))) {
      const absl::Status status = PinNewReplicas();
      if (status.ok() || absl::IsCancelled(status)) continue;
      // The writer has yet to make the pool, or has deleted it.
      pinned_.clear();
      pinner_.reset();
      pool_.reset();
    }
  });
}

void StandbyView::Stop() {
  if (!stopping_.HasBeenNotified()) stopping_.Notify();
  thread_.AwaitIdle();
}

absl::Status StandbyView::PinNewReplicas() {
  if (!pool_) {
    ASSIGN_OR_RETURN(pool_, OpenToRead(client_, name_));
    ASSIGN_OR_RETURN(pinner_, checkpoint::Pinner::Create(*pool_, device_));
  }
  ASSIGN_OR_RETURN(const std::vector<Tensor> tensors, pool_->ListTensors());
  std::map<std::string, Tensor> found;
  std::vector<std::span<char>> ranges;
  for (const Tensor& tensor : tensors) {
    if (pinned_.contains(tensor.spec().name)) continue;
    found.emplace(tensor.spec().name, tensor);
    ranges.emplace_back(static_cast<char*>(tensor.data()), tensor.bytes());
  }
  RETURN_IF_ERROR(
      pinner_->Pin(ranges, [this] { return stopping_.HasBeenNotified(); }));
  pinned_.merge(found);
  return absl::OkStatus();
}

std::optional<std::vector<char*>> StandbyView::Find(
    const checkpoint::Slot& slot) const {
  if (pinner_ == nullptr || slot.stored == nullptr) return std::nullopt;
  std::vector<char*> data;
  for (const checkpoint::Chunk& replica : slot.replicas) {
    if (replica == nullptr) {
      data.push_back(nullptr);
      continue;
    }
    const auto own = pinned_.find(replica->spec().name);
    if (own == pinned_.end() || own->second.bytes() != replica->bytes()) {
      return std::nullopt;
    }
    data.push_back(static_cast<char*>(own->second.data()));
  }
  return data;
}

}  // namespace gpumemd::resume
