#include <dlfcn.h>
#include <nccl.h>

#include <cstring>
#include <exception>
#include <map>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/worker/collectives/collectives.h"
#include "client/worker/collectives/file_store.h"
#include "gpumemd/pool.h"
#include "kernels/cuda/runtime.h"
#include "platform/nccl_library.h"
#include "platform/status_macros.h"

namespace gpumemd {
namespace {

using kernels::cuda::DeviceScope;

// The calls that a communicator makes; NCCL 2.19 has them all.
struct NcclApi {
  decltype(&ncclGetVersion) get_version;
  decltype(&ncclGetErrorString) error_string;
  decltype(&ncclGetLastError) last_error;
  decltype(&ncclGetUniqueId) unique_id;
  decltype(&ncclCommInitRankConfig) init;
  decltype(&ncclCommGetAsyncError) state;
  decltype(&ncclCommAbort) abort;
  decltype(&ncclCommRegister) register_buffer;
  decltype(&ncclCommDeregister) deregister_buffer;
  decltype(&ncclAllReduce) all_reduce;
};

absl::StatusOr<NcclApi> LoadApi() {
  ASSIGN_OR_RETURN(void* library, NcclLibrary());
  absl::Status status;
  const auto find = [&]<typename Call>(Call& call, const char* name) {
    call = reinterpret_cast<Call>(dlsym(library, name));
    if (call != nullptr) return;
    status = absl::FailedPreconditionError(
        absl::StrCat("this NCCL lacks ", name, "; install 2.19 or later"));
  };
  NcclApi api;
  find(api.get_version, "ncclGetVersion");
  find(api.error_string, "ncclGetErrorString");
  find(api.last_error, "ncclGetLastError");
  find(api.unique_id, "ncclGetUniqueId");
  find(api.init, "ncclCommInitRankConfig");
  find(api.state, "ncclCommGetAsyncError");
  find(api.abort, "ncclCommAbort");
  find(api.register_buffer, "ncclCommRegister");
  find(api.deregister_buffer, "ncclCommDeregister");
  find(api.all_reduce, "ncclAllReduce");
  RETURN_IF_ERROR(status);
  return api;
}

ncclDataType_t NcclType(DType dtype) {
  switch (dtype) {
    case DType::kFloat16:
      return ncclFloat16;
    case DType::kBFloat16:
      return ncclBfloat16;
    case DType::kFloat64:
      return ncclFloat64;
    case DType::kInt32:
      return ncclInt32;
    case DType::kInt64:
      return ncclInt64;
    default:
      return ncclFloat32;
  }
}

// The communicator is non-blocking, since only such a one aborts safely.
class NcclCollectives final : public Collectives {
 public:
  NcclCollectives(const NcclApi& api, int ordinal, absl::Duration timeout)
      : api_(api), ordinal_(ordinal), timeout_(timeout) {
    api_.get_version(&version_);
  }

  // ncclCommDestroy would wait for peers that may be dead.
  ~NcclCollectives() override {
    if (comm_ == nullptr) return;
    const DeviceScope scope(ordinal_);
    if (last_collective_ != nullptr) {
      Await("finish its last collective", [&] {
        return cudaEventQuery(last_collective_.get()) != cudaErrorNotReady;
      }).IgnoreError();
    }
    if (comm_ == nullptr) return;
    for (auto& [address, registered] : registered_) Withdraw(registered);
    api_.abort(comm_);
  }

  absl::Status Join(const CommunicatorOptions& options) {
    const DeviceScope scope(ordinal_);
    RETURN_IF_ERROR(kernels::cuda::ToStatus(scope.error(), "open the GPU"));
    ASSIGN_OR_RETURN(last_collective_, kernels::cuda::CreateEvent(ordinal_));
    ncclUniqueId id = {};
    if (options.rank == 0) {
      RETURN_IF_ERROR(Settle(api_.unique_id(&id), "start a group"));
    }
    if (options.size > 1) RETURN_IF_ERROR(ShareId(options, id));
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    return Settle(api_.init(&comm_, options.size, id, options.rank, &config),
                  "form the group");
  }

  std::string Name() const override {
    return absl::StrCat("NCCL ", version_ / 10000, ".", version_ / 100 % 100,
                        ".", version_ % 100);
  }

  absl::Status Register(const Tensor& tensor) override {
    RETURN_IF_ERROR(failure_);
    if (tensor.imported()) {
      return absl::FailedPreconditionError(
          "NCCL cannot register memory that another process allocated; create "
          "the tensor in this process, in a pool opened with `adopt`");
    }
    if (registered_.contains(tensor.data())) return absl::OkStatus();
    Registered fresh{tensor};
    RETURN_IF_ERROR(Enrol(fresh));
    Follow(registered_.emplace(tensor.data(), std::move(fresh)).first->second);
    return absl::OkStatus();
  }

  absl::Status AllReduce(void* data, uint64_t count, DType dtype,
                         Stream stream) override {
    RETURN_IF_ERROR(failure_);
    const DeviceScope scope(ordinal_);
    RETURN_IF_ERROR(Settle(api_.all_reduce(data, data, count, NcclType(dtype),
                                           ncclSum, comm_, stream),
                           "start an all-reduce"));
    return kernels::cuda::ToStatus(
        cudaEventRecord(last_collective_.get(), stream), "use the stream");
  }

  absl::Status Synchronize(Stream stream) override {
    RETURN_IF_ERROR(failure_);
    const DeviceScope scope(ordinal_);
    cudaError_t error = cudaSuccess;
    RETURN_IF_ERROR(Await("finish the queued work", [&] {
      error = cudaStreamQuery(stream);
      return error != cudaErrorNotReady;
    }));
    return kernels::cuda::ToStatus(error, "finish the queued work");
  }

 private:
  struct Registered {
    Tensor tensor;
    // Null while its pool sleeps, or has woken as imported memory.
    void* handle = nullptr;
    std::shared_ptr<void> following;
  };

  absl::Status Enrol(Registered& registered) {
    const DeviceScope scope(ordinal_);
    const Tensor& tensor = registered.tensor;
    return Settle(api_.register_buffer(comm_, tensor.data(), tensor.bytes(),
                                       &registered.handle),
                  "register a buffer");
  }

  void Withdraw(Registered& registered) {
    void* handle = std::exchange(registered.handle, nullptr);
    if (handle == nullptr || comm_ == nullptr) return;
    const DeviceScope scope(ordinal_);
    api_.deregister_buffer(comm_, handle);
  }

  // Redoes the registration when other memory comes to lie at its address, as
  // after a sleep: a stale one hangs. A failure shows in the next collective.
  void Follow(Registered& registered) {
    std::optional<Pool> pool = Pool::Of(registered.tensor);
    if (!pool) return;
    const auto holds = [&registered](const SegmentView& segment) {
      return reinterpret_cast<uintptr_t>(registered.tensor.data()) -
                 reinterpret_cast<uintptr_t>(segment.data) <
             segment.bytes;
    };
    registered.following = pool->Observe(
        {.after_map =
             [this, holds, &registered](const SegmentView& segment) {
               if (holds(segment) && !segment.imported && failure_.ok() &&
                   registered.handle == nullptr) {
                 failure_.Update(Enrol(registered));
               }
             },
         .before_unmap =
             [this, holds, &registered](const SegmentView& segment) {
               if (holds(segment)) Withdraw(registered);
             }});
  }

  static absl::Status ShareId(const CommunicatorOptions& options,
                              ncclUniqueId& id) {
    try {
      FileStore store(options);
      if (options.rank == 0) {
        store.set("nccl", {std::begin(id.internal), std::end(id.internal)});
      } else {
        std::vector<char> bytes = store.get("nccl");
        bytes.resize(sizeof(id.internal));
        std::memcpy(id.internal, bytes.data(), bytes.size());
      }
      return absl::OkStatus();
    } catch (const std::exception& error) {
      return CouldNotMeet(error);
    }
  }

  // Takes a call's result, and waits until the call has been carried out.
  absl::Status Settle(ncclResult_t result, const char* action) {
    if (result == ncclSuccess && comm_ == nullptr) return absl::OkStatus();
    if (result != ncclSuccess && result != ncclInProgress) {
      return Fail(result, action);
    }
    return Await(action, [] { return true; });
  }

  template <typename Done>
  absl::Status Await(const char* action, Done done) {
    const absl::Time start = absl::Now();
    while (true) {
      ncclResult_t state = ncclSuccess;
      const ncclResult_t result = api_.state(comm_, &state);
      if (result != ncclSuccess) return Fail(result, action);
      if (state != ncclSuccess && state != ncclInProgress) {
        return Fail(state, action);
      }
      if (state == ncclSuccess && done()) return absl::OkStatus();
      const absl::Duration waited = absl::Now() - start;
      if (waited > timeout_) {
        return Break(absl::DeadlineExceededError(absl::StrCat(
            "NCCL did not ", action, " within ", absl::FormatDuration(timeout_),
            "; a peer has died or stalled, so form the group again")));
      }
      if (waited < absl::Milliseconds(20)) {
        std::this_thread::yield();
      } else {
        absl::SleepFor(absl::Microseconds(200));
      }
    }
  }

  absl::Status Fail(ncclResult_t result, const char* action) {
    const bool misuse =
        result == ncclInvalidArgument || result == ncclInvalidUsage;
    return Break(absl::Status(
        misuse ? absl::StatusCode::kInvalidArgument
               : absl::StatusCode::kUnavailable,
        absl::StrCat("NCCL failed to ", action, ": ", api_.error_string(result),
                     " (", api_.last_error(comm_),
                     "); set NCCL_DEBUG=WARN for more, and form the group "
                     "again")));
  }

  absl::Status Break(absl::Status failure) {
    if (comm_ != nullptr) api_.abort(std::exchange(comm_, nullptr));
    failure_ = std::move(failure);
    return failure_;
  }

  NcclApi api_;
  int ordinal_;
  absl::Duration timeout_;
  int version_ = 0;
  ncclComm_t comm_ = nullptr;
  kernels::cuda::Event last_collective_;
  std::map<void*, Registered> registered_;
  absl::Status failure_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Collectives>> JoinNccl(
    int ordinal, const CommunicatorOptions& options) {
  ASSIGN_OR_RETURN(const NcclApi api, LoadApi());
  auto collectives =
      std::make_unique<NcclCollectives>(api, ordinal, options.timeout);
  RETURN_IF_ERROR(collectives->Join(options));
  return {std::move(collectives)};
}

}  // namespace gpumemd
