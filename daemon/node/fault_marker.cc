#include "daemon/node/fault_marker.h"

#include "daemon/ledger/names.h"
#include "daemon/ledger/pools.h"

namespace gpumemd {

FaultMarker::FaultMarker(Node& node) : node_(node) {
  for (Backend* backend : Backends()) Watch(*backend);
}

FaultMarker::~FaultMarker() {
  for (Backend* backend : Backends()) backend->OnFault(nullptr);
}

void FaultMarker::Watch(Backend& backend) {
  backend.OnFault([this, device = backend.info().id](const GpuFault& fault) {
    OnFault(device, fault);
  });
}

std::vector<Backend*> FaultMarker::Backends() {
  const Node::Lock lock = node_.Acquire();
  return node_.AllBackends();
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
