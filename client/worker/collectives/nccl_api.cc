#include "client/worker/collectives/nccl_api.h"

#include <dlfcn.h>

#include <cstdlib>
#include <memory>
#include <mutex>
#include <string_view>
#include <thread>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/memory/local_devices.h"
#include "kernels/cuda/runtime.h"
#include "platform/nccl_library.h"
#include "platform/status_macros.h"

namespace gpumemd {
namespace {

constexpr int kOldestVersion = 21900;
constexpr int kSymmetricWindow = 1;  // NCCL_WIN_COLL_SYMMETRIC

absl::StatusOr<NcclApi> FindCalls() {
  ASSIGN_OR_RETURN(void* library, NcclLibrary());
  ASSIGN_OR_RETURN(const int code, NcclVersion());
  // Up to 2.8, the minor version had one digit.
  const int major = code < 10000 ? 1000 : 10000;
  NcclApi api = {
      absl::StrCat(code / major, ".", code % major / 100, ".", code % 100)};
  bool complete = code >= kOldestVersion;
  const auto find = [&]<typename Call>(Call& call, const char* name) {
    call = reinterpret_cast<Call>(dlsym(library, name));
    complete = complete && call != nullptr;
  };
  find(api.error_string, "ncclGetErrorString");
  find(api.last_error, "ncclGetLastError");
  find(api.unique_id, "ncclGetUniqueId");
  find(api.init, "ncclCommInitRankConfig");
  find(api.state, "ncclCommGetAsyncError");
  find(api.abort, "ncclCommAbort");
  find(api.register_buffer, "ncclCommRegister");
  find(api.deregister_buffer, "ncclCommDeregister");
  find(api.all_reduce, "ncclAllReduce");
  find(api.reduce, "ncclReduce");
  find(api.broadcast, "ncclBroadcast");
  find(api.all_gather, "ncclAllGather");
  find(api.reduce_scatter, "ncclReduceScatter");
  find(api.send, "ncclSend");
  find(api.receive, "ncclRecv");
  find(api.group_start, "ncclGroupStart");
  find(api.group_end, "ncclGroupEnd");
  if (!complete) {
    return absl::FailedPreconditionError(absl::StrCat(
        "NCCL ", api.version, " is too old; install 2.19 or later"));
  }
  find(api.register_window, "ncclCommWindowRegister");
  find(api.deregister_window, "ncclCommWindowDeregister");
  return api;
}

}  // namespace

absl::StatusOr<const NcclApi*> NcclApi::Load() {
  static std::mutex mutex;
  static const NcclApi* loaded = nullptr;
  const std::lock_guard lock(mutex);
  if (loaded == nullptr) {
    ASSIGN_OR_RETURN(NcclApi api, FindCalls());
    loaded = new NcclApi(std::move(api));
  }
  return loaded;
}

bool OffersNvls(int ordinal) {
  const char* setting = std::getenv("NCCL_NVLS_ENABLE");
  if (setting != nullptr && std::string_view(setting) == "0") return false;
  const absl::StatusOr<LocalDevice*> gpu = LocalDeviceOf(Device::Gpu(ordinal));
  return gpu.ok() && (*gpu)->info().supports_multicast;
}

void PausePolling(absl::Duration waited) {
  if (waited < absl::Milliseconds(20)) return std::this_thread::yield();
  absl::SleepFor(absl::Microseconds(200));
}

absl::Status NcclHandle::Settle(ncclResult_t result, const char* action) const {
  const absl::Time start = absl::Now();
  // Success, too, may mean that a thread of NCCL's has taken the call.
  while (result == ncclSuccess || result == ncclInProgress) {
    ncclResult_t state = ncclSuccess;
    result = api->state(comm, &state);
    if (result == ncclSuccess) result = state;
    if (result == ncclSuccess) return absl::OkStatus();
    const absl::Duration waited = absl::Now() - start;
    if (waited > timeout) return Late(action);
    PausePolling(waited);
  }
  return Failure(result, action);
}

absl::Status NcclHandle::Failure(ncclResult_t result,
                                 const char* action) const {
  const bool misuse =
      result == ncclInvalidArgument || result == ncclInvalidUsage;
  return {misuse ? absl::StatusCode::kInvalidArgument
                 : absl::StatusCode::kUnavailable,
          absl::StrCat("NCCL failed to ", action, ": ",
                       api->error_string(result), " (", api->last_error(comm),
                       "); set NCCL_DEBUG=WARN for more, and form the group "
                       "again")};
}

absl::Status NcclHandle::Late(const char* action) const {
  return absl::DeadlineExceededError(absl::StrCat(
      "NCCL did not ", action, " within ", absl::FormatDuration(timeout),
      "; a peer has died or stalled, so form the group again"));
}

absl::StatusOr<RangeHandle> NcclHandle::Register(void* data, uint64_t bytes,
                                                 bool window) const {
  if (window && api->register_window == nullptr) {
    return absl::UnimplementedError(
        absl::StrCat("NCCL ", api->version,
                     " has no symmetric windows; install 2.27.3 or later, or "
                     "register plain buffers"));
  }
  const kernels::cuda::DeviceScope scope(ordinal);
  auto handle = std::make_unique<void*>(nullptr);
  absl::Status status =
      window ? Settle(api->register_window(comm, data, bytes, handle.get(),
                                           kSymmetricWindow),
                      "register a window")
             : Settle(api->register_buffer(comm, data, bytes, handle.get()),
                      "register a buffer");
  if (status.ok()) return RangeHandle{*handle, window};
  // A thread of NCCL's may still write there.
  if (absl::IsDeadlineExceeded(status)) std::ignore = handle.release();
  return status;
}

absl::Status NcclHandle::Deregister(RangeHandle range) const {
  if (range.handle == nullptr) return absl::OkStatus();
  const kernels::cuda::DeviceScope scope(ordinal);
  return Settle(range.window ? api->deregister_window(comm, range.handle)
                             : api->deregister_buffer(comm, range.handle),
                "deregister memory");
}

}  // namespace gpumemd
