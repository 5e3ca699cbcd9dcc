#include <algorithm>
#include <array>
#include <atomic>
#include <condition_variable>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "daemon/devices/agent_process.h"
#include "daemon/devices/backend.h"
#include "daemon/devices/fault_watch.h"
#include "daemon/ledger/names.h"
#include "daemon/log.h"
#include "platform/errors.h"

namespace gpumemd {
namespace {

using agent::Reply;
using agent::Request;

// Allocates through a child that sees only this GPU, so that the daemon holds
// no context and survives the driver's faults.
class GpuBackend final : public Backend {
 public:
  explicit GpuBackend(const agent::Gpu& gpu)
      : info_{gpu.uuid(),        gpu.model(),        gpu.total_bytes(),
              gpu.granularity(), gpu.supports_vmm(), gpu.supports_multicast()},
        device_file_(gpu.device_file()),
        index_(gpu.has_index() ? std::optional(gpu.index()) : std::nullopt),
        stocker_(&GpuBackend::KeepStocked, this) {}

  ~GpuBackend() override {
    Restock([&] { stopping_ = true; });
    stocker_.join();
  }

  const DeviceInfo& info() const override { return info_; }
  std::string device_file() const override { return device_file_; }

  absl::StatusOr<Capabilities> Probe() override {
    const std::lock_guard lock(agent_mutex_);
    ASSIGN_OR_RETURN(const Received<Reply> reply, Ask(Request::VERB_PROBE));
    const std::string& no_fabric = reply.message.no_fabric_reason();
    return Capabilities{
        reply.message.cuda_version(), reply.message.nccl_version(),
        no_fabric.empty() ? absl::OkStatus()
                          : absl::FailedPreconditionError(no_fabric)};
  }

  absl::StatusOr<Held> Allocate(uint64_t bytes) override {
    bytes = RoundUp(bytes, info_.granularity);
    if (std::optional<Held> spare = TakeSpare(bytes)) return *std::move(spare);
    const std::lock_guard lock(agent_mutex_);
    absl::StatusOr<Held> memory = AllocateNew(bytes);
    if (absl::IsResourceExhausted(memory.status()) && DropSpares()) {
      memory = AllocateNew(bytes);
    }
    return memory;
  }

  absl::Status CheckAdoptable(int descriptor, uint64_t bytes) override {
    const std::lock_guard lock(agent_mutex_);
    absl::Status status =
        Ask(Request::VERB_CHECK, bytes, {&descriptor, 1}).status();
    if (status.ok() || agent_ == nullptr || !agent_->usable()) return status;
    return absl::InvalidArgumentError(absl::StrFormat(
        "the descriptor is not of %d bytes of ncclMemAlloc memory on %s (%s)",
        bytes, info_.id, status.message()));
  }

  absl::StatusOr<absl::Duration> Copy(std::span<const CopyJob> jobs,
                                      bool to_host) override {
    // Copies need a context, which goes with this child.
    ASSIGN_OR_RETURN(const std::shared_ptr<AgentProcess> copier,
                     AgentProcess::Start(info_.id));
    {
      const std::lock_guard lock(copy_mutex_);
      if (copies_abandoned_) return absl::CancelledError("copies have ended");
      copiers_.insert(copier.get());
    }
    const absl::Cleanup done = [&] {
      const std::lock_guard lock(copy_mutex_);
      copiers_.erase(copier.get());
    };
    absl::Duration took;
    for (const CopyJob& job : jobs) {
      ASSIGN_OR_RETURN(
          const Received<Reply> reply,
          copier->Ask(
              to_host ? Request::VERB_COPY_TO_HOST : Request::VERB_COPY_TO_GPU,
              job.bytes, std::array{job.device_memory, job.host_memory}));
      took += absl::Nanoseconds(reply.message.copy_nanoseconds());
    }
    return took;
  }

  void AbandonCopies() override {
    const std::lock_guard lock(copy_mutex_);
    copies_abandoned_ = true;
    for (const AgentProcess* copier : copiers_) copier->Kill();
  }

  void SetSpares(std::vector<uint64_t> sizes) override {
    const std::lock_guard lock(agent_mutex_);
    for (uint64_t& size : sizes) size = RoundUp(size, info_.granularity);
    DropSpares();
    Restock([&] { wanted_ = std::move(sizes); });
  }

  uint64_t spare_bytes() const override {
    const std::lock_guard lock(stock_mutex_);
    uint64_t bytes = 0;
    for (const auto& [size, spare] : spares_) bytes += spare.bytes;
    return bytes;
  }

  std::optional<int> index() const override { return index_; }

  void OnFault(const FaultHandler& handler) override {
    const std::lock_guard lock(watch_mutex_);
    watch_.reset();
    on_fault_ = handler;
    if (in_service_ && on_fault_) watch_.emplace(info_.id, on_fault_);
  }

  absl::Status fault_watch_status() const override {
    const std::lock_guard lock(watch_mutex_);
    return watch_ ? watch_->status()
                  : absl::FailedPreconditionError("the GPU is drained");
  }

  void SetInService(bool in_service) override {
    const std::lock_guard watch_lock(watch_mutex_);
    if (!in_service) watch_.reset();
    if (in_service && on_fault_ && !watch_) watch_.emplace(info_.id, on_fault_);
    const std::lock_guard lock(agent_mutex_);
    in_service_ = in_service;
    if (in_service) return Restock([] {});
    DropSpares();
    agent_.reset();
  }

 private:
  // These two need `agent_mutex_`.
  absl::StatusOr<Received<Reply>> Ask(Request::Verb verb, uint64_t bytes = 0,
                                      std::span<const int> descriptors = {}) {
    if (!in_service_) {
      return absl::FailedPreconditionError(info_.id + " is drained");
    }
    if (agent_ == nullptr || !agent_->usable()) {
      agent_.reset();
      ASSIGN_OR_RETURN(agent_, AgentProcess::Start(info_.id));
    }
    return agent_->Ask(verb, bytes, descriptors);
  }

  absl::StatusOr<Held> AllocateNew(uint64_t bytes) {
    ASSIGN_OR_RETURN(Received<Reply> reply, Ask(Request::VERB_ALLOCATE, bytes));
    Held memory{.descriptor = std::move(reply.descriptors.at(0)),
                .bytes = reply.message.bytes(),
                .fabric_handle = reply.message.fabric_handle()};
    if (!memory.fabric_handle.empty()) {
      memory.exporter =
          std::shared_ptr<void>(this, [agent = std::weak_ptr(agent_),
                                       handle = memory.fabric_handle](void*) {
            if (const auto running = agent.lock()) running->Release(handle);
          });
    }
    return memory;
  }

  template <typename Edit>
  void Restock(Edit edit) {
    const std::lock_guard lock(stock_mutex_);
    edit();
    restock_ = true;
    restock_asked_.notify_one();
  }

  std::optional<Held> TakeSpare(uint64_t bytes) {
    const std::lock_guard lock(stock_mutex_);
    if (std::ranges::find(wanted_, bytes) == wanted_.end()) return std::nullopt;
    restock_ = true;
    restock_asked_.notify_one();
    auto spare = spares_.extract(bytes);
    if (spare.empty()) return std::nullopt;
    return std::move(spare.mapped());
  }

  bool DropSpares() {
    const std::lock_guard lock(stock_mutex_);
    return !std::exchange(spares_, {}).empty();
  }

  // 0 if none is missing.
  uint64_t MissingSpare() const {
    const std::lock_guard lock(stock_mutex_);
    for (const uint64_t size : wanted_) {
      if (std::cmp_less(spares_.count(size),
                        std::ranges::count(wanted_, size))) {
        return size;
      }
    }
    return 0;
  }

  bool AddSpare() {
    const std::lock_guard agent_lock(agent_mutex_);
    if (!in_service_) return false;
    // Loads NCCL before the first client waits for that.
    if (agent_ == nullptr) {
      const absl::Status probe = Ask(Request::VERB_PROBE).status();
      if (!probe.ok()) {
        Log(LogLevel::kWarning, "GPU_NOT_READY", DeviceName(info_.id),
            MessageOf(probe));
      }
    }
    const uint64_t size = MissingSpare();
    if (size == 0) return false;
    absl::StatusOr<Held> spare = AllocateNew(size);
    if (!spare.ok()) return false;
    const std::lock_guard stock_lock(stock_mutex_);
    spares_.emplace(size, *std::move(spare));
    return true;
  }

  void KeepStocked() {
    std::unique_lock lock(stock_mutex_);
    while (true) {
      restock_asked_.wait(lock, [&] { return restock_; });
      if (stopping_) return;
      restock_ = false;
      lock.unlock();
      // The driver has one lock. Whoever took the spare maps it first.
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
      const bool added = AddSpare();
      lock.lock();
      restock_ = restock_ || added;
    }
  }

  const DeviceInfo info_;
  const std::string device_file_;
  const std::optional<int> index_;

  std::mutex copy_mutex_;
  std::set<const AgentProcess*> copiers_;
  bool copies_abandoned_ = false;

  // Taken before `agent_mutex_`. Writing `in_service_` needs both.
  mutable std::mutex watch_mutex_;
  FaultHandler on_fault_;
  std::optional<FaultWatch> watch_;

  // Taken before `stock_mutex_`.
  std::mutex agent_mutex_;
  bool in_service_ = false;
  std::shared_ptr<AgentProcess> agent_;

  mutable std::mutex stock_mutex_;
  std::condition_variable restock_asked_;
  bool restock_ = false;
  bool stopping_ = false;
  std::vector<uint64_t> wanted_;
  std::multimap<uint64_t, Held> spares_;
  std::thread stocker_;
};

absl::StatusOr<agent::Survey> AskScout(const std::stop_token& stop) {
  ASSIGN_OR_RETURN(const std::shared_ptr<AgentProcess> scout,
                   AgentProcess::Start(""));
  const std::stop_callback end(stop, [&] { scout->Kill(); });
  ASSIGN_OR_RETURN(const Received<Reply> reply,
                   scout->Ask(Request::VERB_LIST_GPUS));
  return reply.message.survey();
}

}  // namespace

GpuSearch FindGpus(const std::stop_token& stop) {
  const absl::StatusOr<agent::Survey> survey = AskScout(stop);
  // Only a driver makes the scout crash or hang.
  if (!survey.ok()) {
    return {.missing = {.reason = MessageOf(survey.status()), .awaited = true}};
  }
  GpuSearch search{
      .missing = {survey->no_gpu_reason(),
                  survey->awaited(),
                  {survey->unserved().begin(), survey->unserved().end()}}};
  for (const agent::Gpu& gpu : survey->gpus()) {
    search.backends.push_back(std::make_unique<GpuBackend>(gpu));
  }
  return search;
}

}  // namespace gpumemd
