#include "client/worker/collectives/nccl_collectives.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/worker/collectives/background_call.h"
#include "client/worker/collectives/deliveries.h"
#include "client/worker/collectives/nccl_api.h"
#include "client/worker/collectives/poison.h"
#include "client/worker/collectives/receipts.h"
#include "kernels/cuda/runtime.h"
#include "platform/status_macros.h"

namespace gpumemd {
namespace {

using Kind = Collective::Kind;
using kernels::cuda::DeviceScope;
using kernels::cuda::Event;
using kernels::cuda::ToStatus;

constexpr auto kWatchPeriod = std::chrono::milliseconds(50);
// How long a collective may still take once a peer's connection has closed.
constexpr absl::Duration kAfterLoss = absl::Milliseconds(500);
// How long the peers get to learn of an abort before it happens.
constexpr absl::Duration kBeforeAbort = absl::Seconds(1);
// How long Shut waits for an abort that a CUDA graph may hold up.
constexpr auto kForGraphs = std::chrono::seconds(2);
// A launch into a full queue blocks inside NCCL, where no abort can reach it.
constexpr size_t kMaxQueued = 256;
constexpr std::array kOps = {ncclSum, ncclAvg, ncclMin, ncclMax, ncclProd};

ncclDataType_t NcclType(DType dtype) {
  switch (dtype) {
    case DType::kFloat16:
      return ncclFloat16;
    case DType::kBFloat16:
      return ncclBfloat16;
    case DType::kFloat32:
      return ncclFloat32;
    case DType::kFloat64:
      return ncclFloat64;
    case DType::kInt8:
      return ncclInt8;
    case DType::kInt32:
      return ncclInt32;
    case DType::kUInt32:
      return ncclUint32;
    case DType::kInt64:
      return ncclInt64;
    case DType::kUInt64:
      return ncclUint64;
    default:
      return ncclUint8;
  }
}

// Or this thread's calls would spoil another thread's graph capture.
void IgnoreCaptures() {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
}

// The communicator is non-blocking, since only such a one aborts safely. A
// watchdog thread times the queued collectives, and is the one that aborts, so
// that a caller who waits in cudaStreamSynchronize is released too.
//
// An aborted kernel passes on whatever it has, and a peer's collective can then
// end with wrong data and no error from NCCL. So the peers are told first.
class NcclCollectives final : public Collectives {
 public:
  NcclCollectives(const NcclHandle& nccl, Collectives& host)
      : Collectives(host.rank(), host.size()),
        peers_(host),
        nccl_(nccl),
        deliveries_(host.size()) {}
  ~NcclCollectives() override { Shut(); }

  absl::Status Join(const ncclUniqueId& id) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    const ncclResult_t result =
        nccl_.api->init(&nccl_.comm, size(), id, rank(), &config);
    const absl::Status joined = nccl_.Settle(result, "form the group");
    watchdog_ = std::thread([this] { Watch(); });
    return RecordFailure(joined);
  }

  std::string Name() const override { return "NCCL " + nccl_.api->version; }

  absl::Status Run(const Collective& call, Stream stream) override {
    const DeviceScope scope(nccl_.ordinal);
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    RETURN_IF_ERROR(
        ToStatus(cudaStreamIsCapturing(stream, &capture), "use the stream"));
    const bool captured = capture != cudaStreamCaptureStatusNone;
    if (!captured) RETURN_IF_ERROR(AwaitQueueUnder(kMaxQueued));
    const std::lock_guard lock(mutex_);
    RETURN_IF_ERROR(status());
    if (peers_.Listen() != Tidings::kNone) return RecordFailure(PeerFailed());
    in_graphs_ = in_graphs_ || captured;
    RETURN_IF_ERROR(RecordFailure(
        nccl_.Settle(Launch(call, stream), "start a collective")));
    deliveries_.Started(call, captured);
    return captured ? absl::OkStatus() : Track(call, stream);
  }

  absl::Status Synchronize(Stream stream) override {
    const DeviceScope scope(nccl_.ordinal);
    const absl::Time start = absl::Now();
    while (true) {
      const cudaError_t error = cudaStreamQuery(stream);
      // An abort also ends the work, so this is read second.
      RETURN_IF_ERROR(status());
      if (error != cudaErrorNotReady) {
        RETURN_IF_ERROR(ToStatus(error, "finish the queued work"));
        const std::lock_guard lock(mutex_);
        return Inspect();
      }
      // A graph's collectives are not in the watchdog's queue.
      const absl::Duration waited = absl::Now() - start;
      if (waited > nccl_.timeout) {
        return RecordFailure(nccl_.Late("finish the queued work"));
      }
      PausePolling(waited);
    }
  }

  void Drain() override {
    const DeviceScope scope(nccl_.ordinal);
    // Now, since a farewell comes next and only the first word counts.
    if (!AwaitQueueUnder(1).ok() || !AwaitReplays().ok() || !status().ok() ||
        !AwaitReceipts()) {
      peers_.RaiseAlarm();
    }
  }

  void Shut() override {
    if (!watchdog_.joinable()) return;
    {
      const std::lock_guard lock(mutex_);
      // With work still queued, deregistering could wait for it.
      if (IsBusy()) RecordFailure(Closed()).IgnoreError();
      shutting_ = true;
    }
    wake_.notify_one();
    watchdog_.join();
  }

  void* NcclComm() override {
    const std::lock_guard lock(mutex_);
    return nccl_.comm;
  }

  bool MayUseNvls() const override { return OffersNvls(nccl_.ordinal); }

  absl::StatusOr<RangeHandle> RegisterRange(void* data, uint64_t bytes,
                                            bool window) override {
    const std::lock_guard lock(mutex_);
    RETURN_IF_ERROR(status());
    absl::StatusOr<RangeHandle> range = nccl_.Register(data, bytes, window);
    // A window is collective, so its failure leaves the ranks out of step.
    if (window && !absl::IsUnimplemented(range.status())) {
      RETURN_IF_ERROR(RecordFailure(range.status()));
    }
    return range;
  }

  absl::Status DeregisterRange(RangeHandle range) override {
    const std::lock_guard lock(mutex_);
    return status().ok() ? nccl_.Deregister(range) : absl::OkStatus();
  }

 private:
  struct Queued {
    Event done;
    absl::Time since;
    Collective call;
  };

  ncclResult_t Launch(const Collective& call, Stream stream) const {
    const NcclApi& api = *nccl_.api;
    const auto& [kind, send, receive, count, dtype, op, root, to, from] = call;
    const ncclDataType_t type = NcclType(dtype);
    const ncclRedOp_t how = kOps[static_cast<size_t>(op)];
    ncclComm_t comm = nccl_.comm;
    switch (kind) {
      case Kind::kAllReduce:
        return api.all_reduce(send, receive, count, type, how, comm, stream);
      case Kind::kReduce:
        return api.reduce(send, receive, count, type, how, root, comm, stream);
      case Kind::kBroadcast:
        return api.broadcast(send, receive, count, type, root, comm, stream);
      case Kind::kAllGather:
        return api.all_gather(send, receive, count, type, comm, stream);
      case Kind::kReduceScatter:
        return api.reduce_scatter(send, receive, count, type, how, comm,
                                  stream);
      default:
        break;
    }
    // The group's end reports the first error within it.
    api.group_start();
    for (int peer = 0; peer < size(); ++peer) {
      const bool all = kind == Kind::kAllToAll;
      const uint64_t at = all ? peer * count : 0;
      if (all || peer == to) {
        api.send(static_cast<const char*>(send) + at, count, type, peer, comm,
                 stream);
      }
      if (all || peer == from) {
        api.receive(static_cast<char*>(receive) + at, count, type, peer, comm,
                    stream);
      }
    }
    return api.group_end();
  }

  absl::Status Track(const Collective& call, Stream stream) {
    if (spare_.empty()) {
      ASSIGN_OR_RETURN(Event event, kernels::cuda::CreateEvent(nccl_.ordinal));
      spare_.push_back(std::move(event));
    }
    RETURN_IF_ERROR(ToStatus(cudaEventRecord(spare_.back().get(), stream),
                             "use the stream"));
    queued_.push_back({std::move(spare_.back()), absl::Now(), call});
    spare_.pop_back();
    return absl::OkStatus();
  }

  // Retires what has ended, and looks for a failure. A collective's time counts
  // from the end of the one before it.
  absl::Status Inspect() {
    RETURN_IF_ERROR(status());
    RETURN_IF_ERROR(
        RecordFailure(nccl_.Settle(ncclSuccess, "finish a collective")));
    while (!queued_.empty()) {
      const cudaError_t error = cudaEventQuery(queued_.front().done.get());
      if (error == cudaErrorNotReady) {
        if (absl::Now() - queued_.front().since <= nccl_.timeout) break;
        return RecordFailure(nccl_.Late("finish a collective"));
      }
      RETURN_IF_ERROR(RecordFailure(ToStatus(error, "finish a collective")));
      deliveries_.Finished(queued_.front().call);
      spare_.push_back(std::move(queued_.front().done));
      queued_.pop_front();
      if (!queued_.empty()) queued_.front().since = absl::Now();
    }
    peers_.receipts()->Give(deliveries_.received());
    // A peer that is lost may merely have exited after its last collective.
    const Tidings tidings = peers_.Listen();
    if (tidings == Tidings::kLost) lost_at_ = std::min(lost_at_, absl::Now());
    const bool in_vain = IsBusy() && absl::Now() - lost_at_ > kAfterLoss;
    if (tidings == Tidings::kAlarm || in_vain)
      return RecordFailure(PeerFailed());
    return absl::OkStatus();
  }

  bool IsBusy() const { return !queued_.empty() || awaiting_replays_; }

  static absl::Status PeerFailed() {
    return absl::UnavailableError(
        "a peer has died, or has given up on the group; see its log, and form "
        "the group again");
  }

  absl::Status AwaitQueueUnder(size_t limit) {
    for (const absl::Time start = absl::Now();;) {
      std::unique_lock lock(mutex_);
      if (queued_.size() >= limit) RETURN_IF_ERROR(Inspect());
      if (queued_.size() < limit) return absl::OkStatus();
      lock.unlock();
      PausePolling(absl::Now() - start);
    }
  }

  // A graph may be replayed on any stream, so this waits for the whole GPU.
  absl::Status AwaitReplays() {
    std::unique_lock lock(mutex_);
    if (!in_graphs_ || !status().ok()) return status();
    awaiting_replays_ = true;
    const auto idle = CallInBackground([ordinal = nccl_.ordinal] {
      const DeviceScope scope(ordinal);
      cudaDeviceSynchronize();
    });
    const absl::Time deadline = absl::Now() + nccl_.timeout;
    while (true) {
      lock.unlock();
      const bool ended =
          idle.wait_for(kWatchPeriod) == std::future_status::ready;
      lock.lock();
      if (ended) break;
      RETURN_IF_ERROR(Inspect());
      if (absl::Now() > deadline) {
        return RecordFailure(nccl_.Late("finish the queued work"));
      }
    }
    awaiting_replays_ = false;
    // A fault in a replay fails every later call.
    return RecordFailure(ToStatus(cudaFree(nullptr), "finish the queued work"));
  }

  // Returns false if a peer that is still there may lack this rank's data.
  bool AwaitReceipts() {
    for (const absl::Time start = absl::Now();;) {
      std::unique_lock lock(mutex_);
      const absl::Duration waited = absl::Now() - start;
      if (peers_.receipts()->Collect(deliveries_.sent()) ||
          peers_.Listen() != Tidings::kNone) {
        return true;
      }
      if (!status().ok() || waited > nccl_.timeout) return false;
      lock.unlock();
      PausePolling(waited);
    }
  }

  // NCCL ends its kernels at once, but returns only when every CUDA graph that
  // has captured one is destroyed, which a program may never do.
  void Abort(ncclComm_t comm, bool in_graphs) const {
    const auto abort = [nccl = nccl_, comm] {
      const DeviceScope scope(nccl.ordinal);
      IgnoreCaptures();
      // ncclCommDestroy would wait for peers that may be dead.
      nccl.api->abort(comm);
    };
    if (!in_graphs) return abort();
    CallInBackground(abort).wait_for(kForGraphs);
  }

  void Watch() {
    const DeviceScope scope(nccl_.ordinal);
    IgnoreCaptures();
    std::unique_lock lock(mutex_);
    while (!shutting_ && Inspect().ok()) wake_.wait_for(lock, kWatchPeriod);
    const bool failed = !status().ok();
    const bool running = failed && (in_graphs_ || !queued_.empty());
    lock.unlock();
    if (running) Poison(Device::Gpu(nccl_.ordinal));
    if (failed) peers_.RaiseAlarm();
    NotifyClosing();
    if (running && size() > 1) absl::SleepFor(kBeforeAbort);
    lock.lock();
    RecordFailure(Closed()).IgnoreError();
    ncclComm_t comm = std::exchange(nccl_.comm, nullptr);
    const bool in_graphs = in_graphs_;
    lock.unlock();
    if (comm != nullptr) Abort(comm, in_graphs);
  }

  Collectives& peers_;
  std::mutex mutex_;  // Held for every call to NCCL but the abort.
  NcclHandle nccl_;
  std::deque<Queued> queued_;
  std::vector<Event> spare_;
  Deliveries deliveries_;
  bool in_graphs_ = false;
  bool awaiting_replays_ = false;
  absl::Time lost_at_ = absl::InfiniteFuture();
  bool shutting_ = false;
  std::condition_variable wake_;
  std::thread watchdog_;
};

// What a rank brings: NCCL's version, and on rank 0 the group's id.
absl::StatusOr<std::string> Prepare(const DeviceScope& scope, int rank) {
  RETURN_IF_ERROR(ToStatus(scope.error(), "open the GPU"));
  ASSIGN_OR_RETURN(const NcclApi* api, NcclApi::Load());
  ncclUniqueId id = {};
  if (const ncclResult_t result = rank == 0 ? api->unique_id(&id) : ncclSuccess;
      result != ncclSuccess) {
    return NcclHandle{api}.Failure(result, "start a group");
  }
  return std::string(id.internal, sizeof(id.internal)) + api->version;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Collectives>> ConnectNccl(
    int ordinal, Collectives& host, absl::Duration timeout) {
  const DeviceScope scope(ordinal);
  const absl::StatusOr<std::string> own = Prepare(scope, host.rank());
  ASSIGN_OR_RETURN(
      const auto all,
      host.AllGatherBytes(
          own.ok() ? "+" + *own : absl::StrCat("-", own.status().message())));
  RETURN_IF_ERROR(own.status());
  ASSIGN_OR_RETURN(const NcclApi* api, NcclApi::Load());
  ncclUniqueId id = {};
  for (size_t rank = 0; rank < all.size(); ++rank) {
    if (!all[rank].starts_with('+') || all[rank].size() <= sizeof(id)) {
      return absl::FailedPreconditionError(absl::StrCat(
          "rank ", rank, " cannot use its GPU: ",
          all[rank].substr(std::min<size_t>(1, all[rank].size()))));
    }
    const std::string version = all[rank].substr(1 + sizeof(id));
    if (version == api->version) continue;
    return absl::FailedPreconditionError(absl::StrCat(
        "rank ", rank, " has NCCL ", version, " and rank ", host.rank(),
        " has ", api->version, "; install one version on all nodes"));
  }
  all[0].copy(id.internal, sizeof(id.internal), 1);
  auto collectives = std::make_unique<NcclCollectives>(
      NcclHandle{api, nullptr, ordinal, timeout}, host);
  RETURN_IF_ERROR(collectives->Join(id));
  return {std::move(collectives)};
}

}  // namespace gpumemd
