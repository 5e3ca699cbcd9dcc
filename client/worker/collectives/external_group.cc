// A group on the caller's collectives, or a group of one on none.

#include <cstring>
#include <map>
#include <memory>
#include <utility>

#include "client/worker/backend/backend.h"
#include "client/worker/collectives/group.h"
#include "platform/status_macros.h"

#if GPUMEMD_HAS_CUDA
#include "client/worker/collectives/nccl_api.h"
#include "kernels/cuda/runtime.h"
#endif

namespace gpumemd {
namespace {

class ExternalCollectives final : public Collectives {
 public:
  ExternalCollectives(ExternalGroup* external, Device device)
      : Collectives(external != nullptr ? external->rank() : 0,
                    external != nullptr ? external->size() : 1),
        external_(external),
        device_(device) {}

  std::string Name() const override {
    return external_ != nullptr ? external_->Name() : "none";
  }

  absl::Status Run(const Collective& call, Stream stream) override {
    RETURN_IF_ERROR(status());
    if (external_ == nullptr) return CopyToSelf(call, stream);
    const absl::Status outcome = external_->Run(call, device_, stream);
    return absl::IsUnavailable(outcome) ? RecordFailure(outcome) : outcome;
  }

  // The caller's library has its own watchdog.
  absl::Status Synchronize([[maybe_unused]] Stream stream) override {
#if GPUMEMD_HAS_CUDA
    if (!device_.is_host()) {
      return kernels::cuda::OnDevice(
          device_.ordinal(), "finish the queued work",
          [&] { return cudaStreamSynchronize(stream); });
    }
#endif
    return absl::OkStatus();
  }

  void Shut() override {
    NotifyClosing();
    RecordFailure(Closed()).IgnoreError();
  }

  void* NcclComm() override {
    if (external_ == nullptr || device_.is_host() || !status().ok()) {
      return nullptr;
    }
    return external_->NcclComm(device_);
  }

#if GPUMEMD_HAS_CUDA
  bool MayUseNvls() const override {
    return !device_.is_host() && OffersNvls(device_.ordinal());
  }

  absl::StatusOr<RangeHandle> RegisterRange(void* data, uint64_t bytes,
                                            bool window) override {
    RETURN_IF_ERROR(status());
    void* comm = NcclComm();
    if (comm == nullptr) return RangeHandle{.window = window};
    ASSIGN_OR_RETURN(const NcclHandle borrowed, Borrow(comm));
    return borrowed.Register(data, bytes, window);
  }

  absl::Status DeregisterRange(RangeHandle range) override {
    void* comm = range.handle != nullptr ? NcclComm() : nullptr;
    if (comm == nullptr) return absl::OkStatus();
    ASSIGN_OR_RETURN(const NcclHandle borrowed, Borrow(comm));
    return borrowed.Deregister(range);
  }
#endif

 private:
#if GPUMEMD_HAS_CUDA
  absl::StatusOr<NcclHandle> Borrow(void* comm) const {
    ASSIGN_OR_RETURN(const NcclApi* api, NcclApi::Load());
    return NcclHandle{api, static_cast<ncclComm_t>(comm), device_.ordinal(),
                      CommunicatorOptions().timeout};
  }
#endif

  absl::Status CopyToSelf(const Collective& call,
                          [[maybe_unused]] Stream stream) const {
    if (call.send == call.receive) return absl::OkStatus();
    const uint64_t bytes = call.count * DTypeSize(call.dtype);
#if GPUMEMD_HAS_CUDA
    if (!device_.is_host()) {
      return kernels::cuda::OnDevice(device_.ordinal(), "copy", [&] {
        return cudaMemcpyAsync(call.receive, call.send, bytes,
                               cudaMemcpyDefault, stream);
      });
    }
#endif
    std::memcpy(call.receive, call.send, bytes);
    return absl::OkStatus();
  }

  ExternalGroup* external_;
  Device device_;
};

class WrappedGroup final : public Group {
 public:
  explicit WrappedGroup(std::unique_ptr<ExternalGroup> external)
      : Group(std::make_unique<ExternalCollectives>(external.get(),
                                                    Device::Host())),
        external_(std::move(external)) {}
  ~WrappedGroup() override { Close(); }

 private:
  absl::StatusOr<std::unique_ptr<Collectives>> BindGpu(int ordinal) override {
    const Device device = Device::Gpu(ordinal);
    if constexpr (!GPUMEMD_HAS_CUDA) return BuiltWithoutCuda(device);
    return {std::make_unique<ExternalCollectives>(external_.get(), device)};
  }

  absl::StatusOr<std::shared_ptr<Group>> Divide(std::span<const int32_t> colors,
                                                std::span<const int32_t> keys,
                                                std::span<const int>) override {
    if (external_ == nullptr) return WrapExternalGroup(nullptr);
    // Every rank checks every part, so that all refuse or none does.
    std::map<int32_t, int32_t> last_keys;
    for (size_t rank = 0; rank < colors.size(); ++rank) {
      int32_t& last = last_keys.emplace(colors[rank], keys[rank]).first->second;
      if (colors[rank] >= 0 && keys[rank] < std::exchange(last, keys[rank])) {
        return absl::InvalidArgumentError(
            "a process group keeps its ranks in order; split it without a key");
      }
    }
    ASSIGN_OR_RETURN(auto part, external_->Split(colors));
    return WrapExternalGroup(std::move(part));
  }

  std::unique_ptr<ExternalGroup> external_;
};

}  // namespace

std::shared_ptr<Group> WrapExternalGroup(
    std::unique_ptr<ExternalGroup> external) {
  return std::make_shared<WrappedGroup>(std::move(external));
}

}  // namespace gpumemd
