#include "client/worker/collectives/collectives.h"

#include <algorithm>
#include <utility>

#include "platform/status_macros.h"

namespace gpumemd {

absl::Status Collectives::status() const {
  const std::lock_guard lock(mutex_);
  return failure_;
}

absl::StatusOr<RangeHandle> Collectives::RegisterRange(void*, uint64_t,
                                                       bool window) {
  RETURN_IF_ERROR(status());
  return RangeHandle{.window = window};
}

absl::Status Collectives::DeregisterRange(RangeHandle) {
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::string>> Collectives::AllGatherBytes(
    std::string_view bytes) {
  const std::lock_guard lock(host_->gather_mutex_);
  const auto gather = [this](const void* send, void* receive, uint64_t count) {
    return host_->Run({Collective::Kind::kAllGather, send, receive, count},
                      nullptr);
  };
  const uint64_t length = bytes.size();
  std::vector<uint64_t> lengths(size_);
  RETURN_IF_ERROR(gather(&length, lengths.data(), sizeof(length)));
  const uint64_t longest = *std::ranges::max_element(lengths);
  std::vector<std::string> all(size_);
  if (longest == 0) return all;
  std::string padded(longest * size_, '\0');
  char* own = padded.data() + longest * rank_;
  std::ranges::copy(bytes, own);
  RETURN_IF_ERROR(gather(own, padded.data(), longest));
  for (int i = 0; i < size_; ++i) {
    all[i] = padded.substr(longest * i, lengths[i]);
  }
  return all;
}

void Collectives::OnClosing(std::function<void()> notice) {
  std::unique_lock lock(mutex_);
  if (!notified_) return notices_.push_back(std::move(notice));
  lock.unlock();
  notice();
}

std::shared_ptr<void> Collectives::Registry(
    const std::function<std::shared_ptr<void>()>& create) {
  std::unique_lock lock(mutex_);
  if (notified_ || registry_ != nullptr) return registry_;
  lock.unlock();  // `create` may call OnClosing.
  const std::shared_ptr<void> created = create();
  const std::lock_guard again(mutex_);
  if (!notified_ && registry_ == nullptr) registry_ = created;
  return registry_;
}

absl::Status Collectives::RecordFailure(const absl::Status& failure) {
  const std::lock_guard lock(mutex_);
  failure_.Update(failure);
  return failure_;
}

void Collectives::NotifyClosing() {
  std::unique_lock lock(mutex_);
  notified_ = true;
  const auto notices = std::exchange(notices_, {});
  const auto registry = std::exchange(registry_, nullptr);
  lock.unlock();
  for (const auto& notice : notices) notice();
}

absl::Status Collectives::Closed() {
  return absl::FailedPreconditionError(
      "the communicator has been closed; form the group again");
}

}  // namespace gpumemd
