#include "daemon/node/node.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "daemon/ledger/quota.h"
#include "platform/status_macros.h"

namespace gpumemd {

Node::Node(Parts& parts)
    : directory_(parts.directory),
      vault_(std::move(parts.records), std::move(parts.parked), events_) {
  for (std::unique_ptr<Backend>& backend : parts.backends) {
    Add(std::move(backend));
  }
  NoteMissing(std::move(parts.missing_gpus));
  const uint64_t limit =
      std::min(parts.descriptor_limit, vault_.store().capacity);
  policy_.max_segments = SegmentLimit(limit);
  policy_.max_processes = limit / kDescriptorsPerProcess;
}

void Node::Add(std::unique_ptr<Backend> backend) {
  const DeviceInfo& info = backend->info();
  policy_.device_bytes[info.id] = info.total_bytes;
  backends_[info.id] = std::move(backend);
}

void Node::NoteMissing(MissingGpus missing) {
  if (!missing.awaited) ready_ = true;
  missing.awaited = !ready_;
  policy_.absence = missing.awaited
                        ? "it is still waiting for its GPUs: " + missing.reason
                        : absl::StrJoin(missing.unserved, ". ");
  missing_gpus_ = std::move(missing);
}

absl::StatusOr<std::unique_ptr<Node>> Node::Recover(Parts parts) {
  std::unique_ptr<Node> node(new Node(parts));
  node->Configure(std::move(parts.config));
  if (!parts.ledger_damage.empty()) {
    node->events_.Add(LogLevel::kError, "LEDGER_DAMAGED", "",
                      parts.ledger_damage);
  }
  ASSIGN_OR_RETURN(node->lost_pools_,
                   node->vault_.Recover(std::move(parts.retrieved)));
  for (const auto& [device, backend] : node->backends_) {
    backend->SetInService(node->ledger().FindDrain(device) == 0);
  }
  return node;
}

bool Node::Wait(Lock& lock, absl::Time deadline) {
  const absl::Duration left = deadline - absl::Now();
  if (stopping_ || left <= absl::ZeroDuration()) return false;
  changed_.wait_for(lock,
                    absl::ToChronoNanoseconds(std::min(left, absl::Hours(1))));
  return true;
}

absl::Status Node::Commit(Change change, const HeldMap& fresh) {
  RETURN_IF_ERROR(CheckRunning());
  RETURN_IF_ERROR(CheckRecordRoom(ledger(), change));
  Notify();
  return vault_.Commit(std::move(change), fresh);
}

void Node::CommitFact(Change change) {
  Notify();
  vault_.CommitFact(std::move(change));
}

void Node::Stop() {
  stopping_ = true;
  for (const auto& [device, backend] : backends_) backend->AbandonCopies();
  Notify();
}

absl::Status Node::CheckRunning() const {
  return stopping_ ? absl::UnavailableError("the daemon is stopping")
                   : absl::OkStatus();
}

void Node::SearchForGpus(Lock& lock) {
  // One that is under way may have begun before the driver was ready.
  const uint64_t awaited = searches_begun_ + 1;
  const absl::Time deadline = absl::Now() + absl::Minutes(2);
  search_wanted_ = true;
  Notify();
  while (!serves_gpus() && searches_finished_ < awaited) {
    if (!Wait(lock, deadline)) return;
  }
}

bool Node::AwaitTurnToSearch(Lock& lock, absl::Time deadline) {
  while (!search_wanted_) {
    if (!Wait(lock, deadline)) break;
  }
  search_wanted_ = false;
  ++searches_begun_;
  return !stopping_;
}

void Node::FinishSearch(GpuSearch search) {
  for (std::unique_ptr<Backend>& backend : search.backends) {
    // Neither is slow on a backend that has no agent yet.
    backend->SetSpares(config_.spares);
    backend->SetInService(ledger().FindDrain(backend->info().id) == 0);
    Add(std::move(backend));
  }
  NoteMissing(std::move(search.missing));
  ++searches_finished_;
  Notify();
}

void Node::Configure(Config config) {
  SetLogLevel(config.log_level);
  const std::vector<uint64_t> spares = config.spares;
  Lock lock = Acquire();
  config_ = std::move(config);
  policy_.defaults = config_.defaults;
  policy_.tenants.clear();
  for (const auto& [name, tenant] : config_.tenants) {
    policy_.tenants[name] = tenant.policy;
  }
  policy_.host_budget =
      config_.host_budget.Of(policy_.device_bytes.at(kHostDevice));
  Notify();
  const std::vector<Backend*> backends = AllBackends();
  lock.unlock();
  for (Backend* backend : backends) backend->SetSpares(spares);
}

std::vector<Backend*> Node::AllBackends() const {
  std::vector<Backend*> all;
  all.reserve(backends_.size());
  for (const auto& entry : backends_) all.push_back(entry.second.get());
  return all;
}

}  // namespace gpumemd
