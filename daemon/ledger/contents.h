#ifndef GPUMEMD_DAEMON_LEDGER_CONTENTS_H_
#define GPUMEMD_DAEMON_LEDGER_CONTENTS_H_

#include <string>

#include "absl/status/statusor.h"
#include "daemon/ledger/leases.h"
#include "daemon/ledger/ledger.h"
#include "daemon/ledger/policy.h"
#include "gpumemd/v1/memory_service.pb.h"

// Decisions on a pool's segments and tensors. In each Change that makes a
// segment or a batch, that is the first record put.
namespace gpumemd {

// Whether a batch is staged and not yet published.
bool IsHidden(const Ledger& ledger, const PoolEntry& pool, Id batch);

// What the holder may see after `cursor`.
v1::Contents ContentsOf(const Ledger& ledger, const Hold& hold, Id cursor);

// The segment, if the holder may map it.
absl::StatusOr<const ledger::Segment*> FindMappable(const Ledger& ledger,
                                                    const Hold& hold,
                                                    Id segment);

// Makes a segment of `bytes`, or gives `request.replaces()` new memory. Either
// way its descriptor_key is new.
absl::StatusOr<Change> PlanCreateSegment(
    const Ledger& ledger, const Policy& policy, const Hold& hold,
    const v1::CreateSegmentRequest& request, uint64_t bytes);

// An empty Change if it is gone already.
absl::StatusOr<Change> PlanDeleteSegment(const Hold& hold, Id segment);

absl::StatusOr<Change> PlanCreateTensors(
    const Ledger& ledger, const Hold& hold,
    const v1::CreateTensorsRequest& request);

absl::StatusOr<Change> PlanPublish(const Ledger& ledger, const Hold& hold,
                                   const v1::PublishPoolRequest& request);

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_LEDGER_CONTENTS_H_
