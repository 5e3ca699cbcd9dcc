#ifndef GPUMEMD_CLIENT_WORKER_COLLECTIVES_NCCL_API_H_
#define GPUMEMD_CLIENT_WORKER_COLLECTIVES_NCCL_API_H_

#include <nccl.h>

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/worker/collectives/collectives.h"

namespace gpumemd {

// The calls that a communicator makes.
struct NcclApi {
  // FAILED_PRECONDITION without NCCL 2.19 or later.
  static absl::StatusOr<const NcclApi*> Load();

  std::string version;  // Such as "2.28.9".
  decltype(&ncclGetErrorString) error_string;
  decltype(&ncclGetLastError) last_error;
  decltype(&ncclGetUniqueId) unique_id;
  decltype(&ncclCommInitRankConfig) init;
  decltype(&ncclCommGetAsyncError) state;
  decltype(&ncclCommAbort) abort;
  decltype(&ncclCommRegister) register_buffer;
  decltype(&ncclCommDeregister) deregister_buffer;
  decltype(&ncclAllReduce) all_reduce;
  decltype(&ncclReduce) reduce;
  decltype(&ncclBroadcast) broadcast;
  decltype(&ncclAllGather) all_gather;
  decltype(&ncclReduceScatter) reduce_scatter;
  decltype(&ncclSend) send;
  decltype(&ncclRecv) receive;
  decltype(&ncclGroupStart) group_start;
  decltype(&ncclGroupEnd) group_end;
  // Null before NCCL 2.27, whose header lacks them too.
  ncclResult_t (*register_window)(ncclComm_t, void*, size_t, void**, int);
  ncclResult_t (*deregister_window)(ncclComm_t, void*);
};

// An NCCL communicator that someone else owns. It may be non-blocking. Each
// `action` completes "NCCL failed to ...".
struct NcclHandle {
  // Takes a call's result, and waits until the call has been carried out.
  absl::Status Settle(ncclResult_t result, const char* action) const;
  absl::Status Failure(ncclResult_t result, const char* action) const;
  absl::Status Late(const char* action) const;

  absl::StatusOr<RangeHandle> Register(void* data, uint64_t bytes,
                                       bool window) const;
  absl::Status Deregister(RangeHandle range) const;

  const NcclApi* api;
  ncclComm_t comm;
  int ordinal;
  absl::Duration timeout;
};

// Whether the GPU has multicast, and the environment lets NCCL use it.
bool OffersNvls(int ordinal);

// One turn of a polling loop that has lasted `waited`.
void PausePolling(absl::Duration waited);

}  // namespace gpumemd

#endif  // GPUMEMD_CLIENT_WORKER_COLLECTIVES_NCCL_API_H_
