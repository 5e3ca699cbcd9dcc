#include "daemon/node/fault_marker.h"

#include "daemon/ledger/names.h"
#include "daemon/ledger/pools.h"

namespace gpumemd {

FaultMarker::FaultMarker(Node& node) : node_(node) {
  for (const auto& entry : node_.backends()) {
    entry.second->OnFault([this, device = entry.first](const GpuFault& fault) {
      OnFault(device, fault);
    });
  }
}

FaultMarker::~FaultMarker() {
  for (const auto& entry : node_.backends()) entry.second->OnFault(nullptr);
}

void FaultMarker::OnFault(const std::string& device, const GpuFault& fault) {
  if (!fault.damaging) {
    return node_.events().Add(LogLevel::kWarning, "GPU_XID", DeviceName(device),
                              fault.description);
  }
  const std::string cause =
      fault.description + " at " +
      absl::FormatTime("%Y-%m-%dT%H:%M:%SZ", absl::Now(), absl::UTCTimeZone());
  const Node::Lock lock = node_.Acquire();
  node_.events().Add(LogLevel::kError, "GPU_FAULT", DeviceName(device),
                     fault.description);
  Change change;
  for (const auto& [id, pool] : node_.ledger().pools()) {
    // A pool keeps the first cause; an empty one has nothing to lose.
    if (pool.device() != device || !pool.awake() || pool.bytes == 0 ||
        !pool.resource().suspect().empty()) {
      continue;
    }
    EditPool(change, node_.ledger(), pool).set_suspect(cause);
    node_.events().Add(LogLevel::kError, "POOL_SUSPECT", pool.name(),
                       fault.description + " may have damaged it");
  }
  if (!change.put().empty()) node_.CommitFact(std::move(change));
}

}  // namespace gpumemd
