#include "daemon/devices/agent.h"

#include <sys/mman.h>

#include <algorithm>
#include <map>
#include <optional>
#include <thread>

#include "absl/time/clock.h"
#include "daemon/devices/agent.pb.h"
#include "daemon/devices/gpu_survey.h"
#include "platform/errors.h"
#include "platform/local_device.h"
#include "platform/nccl_library.h"
#include "platform/placement.h"
#include "platform/status_macros.h"
#include "proto/packets.h"

namespace gpumemd {
namespace {

using agent::Reply;
using agent::Request;

absl::StatusOr<LocalDevice*> OwnGpu() {
  RETURN_IF_ERROR(VisibleGpus().status());
  if (VisibleGpus()->size() != 1) {
    return absl::NotFoundError("the GPU is gone; check nvidia-smi");
  }
  return VisibleGpus()->front();
}

absl::StatusOr<std::unique_ptr<Region>> MapWhole(LocalDevice& device,
                                                 const UniqueFd& memory,
                                                 uint64_t bytes) {
  ASSIGN_OR_RETURN(std::unique_ptr<Region> region, device.Reserve(bytes));
  RETURN_IF_ERROR(region->Map(memory.get(), false));
  return region;
}

// Pinning faults pages in one at a time, which is slower than the copy.
void FaultIn(const Region& host) {
  constexpr uint64_t kLeastShare = uint64_t{64} << 20;
  const uint64_t share = RoundUp(
      host.bytes() / std::clamp(std::thread::hardware_concurrency(), 1U, 16U) +
          1,
      kLeastShare);
  std::vector<std::jthread> threads;
  for (uint64_t at = 0; at < host.bytes(); at += share) {
    threads.emplace_back([&host, at, share] {
      madvise(host.data() + at, std::min(share, host.bytes() - at),
              MADV_POPULATE_WRITE);
    });
  }
}

class Agent {
 public:
  // Sets `result` to the descriptor that goes with the reply, if any.
  absl::Status Answer(const Received<Request>& received, Reply& reply,
                      UniqueFd& result) {
    const Request& request = received.message;
    if (request.verb() == Request::VERB_LIST_GPUS) {
      *reply.mutable_survey() = SurveyGpus();
      return absl::OkStatus();
    }
    reply.set_needs_replacing(!OwnGpu().ok());
    ASSIGN_OR_RETURN(gpu_, OwnGpu());
    switch (request.verb()) {
      case Request::VERB_PROBE:
        return Probe(reply);
      case Request::VERB_ALLOCATE:
        return Allocate(request.bytes(), reply, result);
      case Request::VERB_CHECK:
        return CheckAdoptable(received.descriptors.at(0), request.bytes());
      case Request::VERB_COPY_TO_HOST:
      case Request::VERB_COPY_TO_GPU:
        return Copy(received, reply);
      default:
        return absl::InternalError("the GPU agent got an unknown request");
    }
  }

  // Ends our own hold on the last allocation.
  void UnmapSpent() { spent_.reset(); }

  void Release(const std::string& fabric_handle) {
    exported_.erase(fabric_handle);
  }

 private:
  absl::Status CheckAdoptable(const UniqueFd& memory, uint64_t bytes) {
    ASSIGN_OR_RETURN(const std::unique_ptr<Region> region,
                     MapWhole(*gpu_, memory, bytes));
    return CheckPlacement(*region);
  }

  // The driver sets up this process's GPU address space for its first mapping,
  // and its table of exports for the node's first, and drops each with the
  // last. That takes 1.3 ms apiece, which one small allocation saves for good.
  absl::Status KeepDriverWarm() {
    if (anchor_.region != nullptr) return absl::OkStatus();
    ASSIGN_OR_RETURN(anchor_, gpu_->Allocate(1));
    return absl::OkStatus();
  }

  // A GPU claims fabric support even where IMEX is not set up, so we try.
  absl::Status Probe(Reply& reply) {
    RETURN_IF_ERROR(KeepDriverWarm());
    ASSIGN_OR_RETURN(const LocalDevice::Allocation trial, gpu_->Allocate(1));
    reply.set_cuda_version(CudaDriverVersion());
    reply.set_nccl_version(NcclVersion().value_or(0));
    const absl::Status fabric = trial.region->ExportFabric().status();
    reply.set_no_fabric_reason(MessageOf(fabric));
    try_fabric_ = fabric.ok();
    return absl::OkStatus();
  }

  absl::Status Allocate(uint64_t bytes, Reply& reply, UniqueFd& result) {
    RETURN_IF_ERROR(KeepDriverWarm());
    ASSIGN_OR_RETURN(LocalDevice::Allocation memory, gpu_->Allocate(bytes));
    reply.set_bytes(memory.region->bytes());
    result = std::move(memory.descriptor);
    spent_ = std::move(memory.region);
    if (!try_fabric_) return absl::OkStatus();
    const absl::StatusOr<std::string> handle = spent_->ExportFabric();
    try_fabric_ = handle.ok();
    if (handle.ok()) {
      reply.set_fabric_handle(*handle);
      exported_[*handle] = std::move(spent_);
    }
    return absl::OkStatus();
  }

  absl::Status Copy(const Received<Request>& received, Reply& reply) {
    const uint64_t bytes = received.message.bytes();
    ASSIGN_OR_RETURN(const std::unique_ptr<Region> device,
                     MapWhole(*gpu_, received.descriptors.at(0), bytes));
    ASSIGN_OR_RETURN(std::unique_ptr<Region> mapped,
                     MapWhole(HostDevice(), received.descriptors.at(1), bytes));
    const Region& host = *pinned_.emplace_back(std::move(mapped));
    FaultIn(host);
    RETURN_IF_ERROR(gpu_->Pin(host.data(), bytes));
    const absl::Time start = absl::Now();
    RETURN_IF_ERROR(received.message.verb() == Request::VERB_COPY_TO_HOST
                        ? gpu_->Copy(host.data(), device->data(), bytes)
                        : gpu_->Copy(device->data(), host.data(), bytes));
    reply.set_copy_nanoseconds(absl::ToInt64Nanoseconds(absl::Now() - start));
    return absl::OkStatus();
  }

  LocalDevice* gpu_ = nullptr;
  bool try_fabric_ = true;
  LocalDevice::Allocation anchor_;
  std::unique_ptr<Region> spent_;
  std::map<std::string, std::unique_ptr<Region>> exported_;
  std::vector<std::unique_ptr<Region>> pinned_;
};

}  // namespace

void RunAgent(int socket) {
  Agent agent;
  while (true) {
    absl::StatusOr<Received<Request>> request =
        ReceiveMessage<Request>(socket, absl::InfiniteDuration());
    if (!request.ok()) return;
    if (request->message.verb() == Request::VERB_RELEASE) {
      agent.Release(request->message.fabric_handle());
      continue;
    }
    Reply reply;
    UniqueFd result;
    const absl::Status status = agent.Answer(*request, reply, result);
    request->descriptors.clear();
    reply.MergeFrom(ReplyOf<Reply>(status));
    const int descriptor = result.get();
    if (!SendMessage(socket, reply, {&descriptor, result.valid() ? 1U : 0U})
             .ok()) {
      return;
    }
    // The driver has one lock, and the client is about to map the memory.
    if (result.valid()) {
      result.Reset();
      AwaitReadable(socket, absl::Milliseconds(2));
    }
    agent.UnmapSpent();
  }
}

}  // namespace gpumemd
