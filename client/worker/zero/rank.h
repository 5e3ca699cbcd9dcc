#ifndef GPUMEMD_CLIENT_WORKER_ZERO_RANK_H_
#define GPUMEMD_CLIENT_WORKER_ZERO_RANK_H_

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "client/worker/backend/backend.h"
#include "client/worker/gradients/pack.h"
#include "client/worker/gradients/side_stream.h"
#include "client/worker/zero/layout.h"
#include "gpumemd/distributed_fused_adam.h"

namespace gpumemd::zero {

// For dtypes that PlanLayout has checked. A null source stands for zeros.
inline kernels::PackRange Copy(void* to, DType to_dtype, const void* from,
                               DType from_dtype, uint64_t count) {
  return {to, from, count, *PackTypeOf(to_dtype), *PackTypeOf(from_dtype)};
}

inline kernels::PackRange Added(kernels::PackRange range) {
  range.add = true;
  return range;
}

using Transfers = std::vector<kernels::PackRange>;

// What the parts of one rank's optimizer share.
struct Rank {
  char* Slot(uint32_t bucket) const {
    return exchange + layout.staging_offset +
           bucket % layout.slots * layout.slot_bytes;
  }
  bool Holds(const Fragment& fragment) const {
    return fragment.rank == shards.rank();
  }
  void* Weight(const Fragment& fragment) const {
    return Element(places[fragment.parameter].weight,
                   layout.buckets[fragment.bucket].types.weight,
                   fragment.start);
  }
  absl::Status Run(const Transfers& transfers, Stream stream) const {
    return Pack(shards.device(), transfers, stream);
  }
  // Over shards and replicas alike.
  absl::Status MaxOverRanks(const void* send, void* receive, uint64_t count,
                            DType dtype, Stream stream) {
    absl::Status status =
        shards.AllReduce(send, receive, count, dtype, ReduceOp::kMax, stream);
    if (!status.ok() || !options.replicas.has_value()) return status;
    return options.replicas->AllReduce(receive, receive, count, dtype,
                                       ReduceOp::kMax, stream);
  }

  Communicator shards;
  ShardingOptions options;
  Layout layout;
  std::unique_ptr<Backend> backend;
  std::unique_ptr<SideStream> side;
  std::vector<DistributedFusedAdam::Place> places;
  char* weights = nullptr;
  char* exchange = nullptr;
  bool gathering = false;  // The side stream may be gathering weights.
};

}  // namespace gpumemd::zero

#endif  // GPUMEMD_CLIENT_WORKER_ZERO_RANK_H_
