#ifndef GPUMEMD_TESTS_WORKER_ABORTED_GROUP_H_
#define GPUMEMD_TESTS_WORKER_ABORTED_GROUP_H_

#include <climits>
#include <memory>
#include <string>
#include <utility>

#include "client/worker/backend/backend.h"
#include "gpumemd/communicator.h"
#include "platform/status_macros.h"

namespace gpumemd {

// All-gathers for any device, over a real group of the host. Once aborted it
// acts as NCCL's queued kernels do: it reports nothing, leaves its output as it
// was, and may still reach its peers.
class AbortedGroup final : public ExternalGroup {
 public:
  explicit AbortedGroup(Communicator real) : real_(std::move(real)) {}

  // How many more calls get their output, and how many more reach the peers.
  void Abort(int heard, int sent) {
    heard_ = heard;
    sent_ = sent;
  }

  int rank() const override { return real_.rank(); }
  int size() const override { return real_.size(); }
  std::string Name() const override { return "aborted"; }
  void* NcclComm(Device) override { return nullptr; }
  absl::StatusOr<std::unique_ptr<ExternalGroup>> Split(
      std::span<const int32_t>) override {
    return absl::UnimplementedError("it only gathers");
  }

  absl::Status Run(const Collective& call, Device device,
                   Stream stream) override {
    if (call.kind != Collective::Kind::kAllGather) return Split({}).status();
    if (sent_-- <= 0) return absl::OkStatus();
    ASSIGN_OR_RETURN(const auto backend, Backend::Create(device));
    std::string own(call.count, '\0');
    std::string all(call.count * size(), '\0');
    RETURN_IF_ERROR(backend->Read(own.data(), call.send, own.size(), stream));
    RETURN_IF_ERROR(
        real_.AllGather(own.data(), all.data(), own.size(), DType::kUInt8));
    if (heard_-- <= 0) return absl::OkStatus();
    return backend->Write(call.receive, all, stream);
  }

 private:
  Communicator real_;
  int heard_ = INT_MAX;
  int sent_ = INT_MAX;
};

}  // namespace gpumemd

#endif  // GPUMEMD_TESTS_WORKER_ABORTED_GROUP_H_
