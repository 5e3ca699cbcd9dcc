// Communicator::Register.

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "absl/strings/str_format.h"
#include "client/worker/collectives/collectives.h"
#include "gpumemd/communicator.h"
#include "gpumemd/pool.h"
#include "platform/status_macros.h"

namespace gpumemd {
namespace {

// A registration that is redone when other memory comes to lie at its address,
// as after a sleep: a stale one hangs.
class Registered {
 public:
  Registered(Collectives& collectives, Tensor tensor)
      : collectives_(collectives), tensor_(std::move(tensor)) {}
  ~Registered() {
    following_.reset();
    Withdraw();
  }

  absl::Status Start() {
    RETURN_IF_ERROR(Enrol());
    std::optional<Pool> pool = Pool::Of(tensor_);
    if (!pool) return absl::OkStatus();
    following_ =
        pool->Observe({.after_map =
                           [this](const SegmentView& segment) {
                             if (In(segment) && !segment.imported && !range_) {
                               Enrol().IgnoreError();
                             }
                           },
                       .before_unmap =
                           [this](const SegmentView& segment) {
                             if (In(segment)) Withdraw();
                           }});
    return absl::OkStatus();
  }

 private:
  bool In(const SegmentView& segment) const {
    return reinterpret_cast<uintptr_t>(tensor_.data()) -
               reinterpret_cast<uintptr_t>(segment.data) <
           segment.bytes;
  }
  absl::Status Enrol() {
    ASSIGN_OR_RETURN(range_, collectives_.RegisterRange(
                                 tensor_.data(), tensor_.bytes(), false));
    return absl::OkStatus();
  }
  void Withdraw() {
    if (range_) collectives_.DeregisterRange(*range_).IgnoreError();
    range_.reset();
  }

  Collectives& collectives_;
  Tensor tensor_;
  std::optional<RangeHandle> range_;
  std::shared_ptr<void> following_;
};

using Registry = std::map<void*, Registered>;

}  // namespace

absl::Status Communicator::Register(const Tensor& tensor) {
  if (tensor.device() != device_) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the tensor is on %s and the communicator on %s; use one device",
        tensor.device().ToString(), device_.ToString()));
  }
  if (tensor.bytes() == 0 || device_.is_host()) return absl::OkStatus();
  if (tensor.imported()) {
    return absl::FailedPreconditionError(
        "NCCL cannot register memory that another process allocated; create "
        "the tensor in this process, in a pool opened with `adopt`");
  }
  const auto registry = std::static_pointer_cast<Registry>(
      collectives_->Registry([] { return std::make_shared<Registry>(); }));
  if (registry == nullptr) return status();
  const auto [entry, fresh] =
      registry->try_emplace(tensor.data(), *collectives_, tensor);
  const absl::Status started = fresh ? entry->second.Start() : absl::OkStatus();
  if (!started.ok()) registry->erase(entry);
  return started;
}

}  // namespace gpumemd
