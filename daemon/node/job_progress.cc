#include "daemon/node/job_progress.h"

#include <unistd.h>

#include <algorithm>
#include <memory>
#include <utility>

#include "daemon/ledger/job_pools.h"
#include "proto/job_status.h"
#include "proto/times.h"
#include "proto/validation.h"

namespace gpumemd {
namespace {

// Where a rank's JobStatus lies. `memory` is null if it has none to read.
struct StatusPlace {
  std::shared_ptr<const Held> memory;
  uint64_t offset = 0;
};

// By JobMember::live_pool.
using RankPlaces = std::map<std::string, StatusPlace>;

StatusPlace FindStatus(Node& node, const PoolEntry& copies) {
  if (copies.device() != kHostDevice || !copies.awake()) return {};
  const Ledger& ledger = node.ledger();
  for (const Id batch : copies.batches) {
    for (const v1::Tensor& tensor : ledger.batch(batch).tensors()) {
      if (tensor.name() != kJobStatusTensor) continue;
      const absl::StatusOr<uint64_t> bytes = TensorBytes(
          tensor.name(), tensor.dtype(), tensor.shape(), tensor.strides());
      if (bytes.value_or(0) < sizeof(JobStatus)) return {};
      const Id key = ledger.segment(tensor.segment()).descriptor_key();
      return {node.vault().held(key), tensor.offset()};
    }
  }
  return {};
}

std::optional<JobStatus> ReadStatus(const StatusPlace& place) {
  JobStatus status = {};
  if (place.memory == nullptr ||
      pread(place.memory->descriptor.get(), &status, sizeof(status),
            static_cast<off_t>(place.offset)) != sizeof(status) ||
      status.safe_step_plus_one == 0) {
    return std::nullopt;
  }
  return status;
}

std::optional<v1::SafeStep> ReadSafeStep(const RankPlaces& ranks) {
  // The step plus one, and its time in nanoseconds.
  std::pair<uint64_t, int64_t> least = {UINT64_MAX, INT64_MAX};
  for (const auto& [rank, place] : ranks) {
    const std::optional<JobStatus> status = ReadStatus(place);
    if (!status) return std::nullopt;
    least =
        std::min(least, {status->safe_step_plus_one, status->safe_unix_nanos});
  }
  v1::SafeStep safe;
  safe.set_step(least.first - 1);
  *safe.mutable_commit_time() = ToProto(std::clamp(
      absl::FromUnixNanos(least.second), absl::UnixEpoch(), absl::Now()));
  return safe;
}

}  // namespace

std::map<std::string, JobProgress> ReadJobProgress(Node& node,
                                                   Node::Lock& lock) {
  const Ledger& ledger = node.ledger();
  std::map<std::string, JobProgress> jobs;
  std::map<std::string, RankPlaces> places;
  for (const auto& [id, pool] : ledger.pools()) {
    const std::optional<JobMember> member = JobMemberOf(pool.resource());
    if (!member) continue;
    jobs[member->job].running |= std::ranges::any_of(
        pool.leases, [&](Id lease) { return ledger.lease(lease).writer(); });
    StatusPlace& place = places[member->job][member->live_pool];
    if (member->part == kCopiesPart) place = FindStatus(node, pool);
  }
  return Unlocked(lock, [&] {
    for (const auto& [job, ranks] : std::exchange(places, {})) {
      jobs[job].safe_step = ReadSafeStep(ranks);
    }
    return std::move(jobs);
  });
}

std::optional<JobStatus> ReadStatusOfRank(Node& node, Node::Lock& lock,
                                          const PoolEntry& live) {
  const PoolEntry* copies =
      node.ledger().FindPoolByName(live.name() + "." + kCopiesPart);
  if (copies == nullptr) return std::nullopt;
  const std::optional<JobMember> own = JobMemberOf(live.resource());
  const std::optional<JobMember> other = JobMemberOf(copies->resource());
  if (!own || !other || own->job != other->job) return std::nullopt;
  StatusPlace place = FindStatus(node, *copies);
  return Unlocked(lock, [&] { return ReadStatus(std::exchange(place, {})); });
}

}  // namespace gpumemd
