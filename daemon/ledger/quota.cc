#include "daemon/ledger/quota.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "platform/errors.h"
#include "platform/local_device.h"
#include "platform/status_macros.h"
#include "platform/text.h"

namespace gpumemd {
namespace {

bool Exceeds(uint64_t used, uint64_t more, uint64_t limit) {
  return more > 0 && (used > limit || more > limit - used);
}

std::string KindOf(const std::string& device) {
  return device == kHostDevice ? device : kAnyGpu;
}

}  // namespace

absl::Status CheckDeviceExists(const Policy& policy,
                               const std::string& device) {
  if (policy.device_bytes.contains(device)) return absl::OkStatus();
  return WithDetail(
      absl::NotFoundError(absl::StrFormat(
          "the daemon serves no device %s, only %s; %s", Quote(device),
          absl::StrJoin(policy.device_bytes, ", ",
                        [](std::string* out, const auto& entry) {
                          out->append(entry.first);
                        }),
          policy.absence.empty() ? "`gpumemctl doctor` says why"
                                 : policy.absence)),
      {"DEVICE_NOT_FOUND", {{"device", device}}});
}

absl::Status CheckDeviceAllowed(const Policy& policy, const std::string& tenant,
                                const std::string& device) {
  RETURN_IF_ERROR(CheckDeviceExists(policy, device));
  const auto& devices = policy.For(tenant).devices;
  if (!devices || devices->contains(device) ||
      devices->contains(KindOf(device))) {
    return absl::OkStatus();
  }
  return WithDetail(
      absl::PermissionDeniedError(absl::StrFormat(
          "tenant %s may not use %s; an operator can add it to the tenant's "
          "`devices`",
          tenant, device)),
      {"DEVICE_NOT_ALLOWED", {{"tenant", tenant}, {"device", device}}});
}

absl::Status CheckNotDraining(const Ledger& ledger, const std::string& device) {
  if (ledger.FindDrain(device) == 0) return absl::OkStatus();
  return WithDetail(
      absl::FailedPreconditionError(absl::StrFormat(
          "%s is drained; use another device, or run `gpumemctl drain --undo "
          "%s`",
          device, device)),
      {"DEVICE_DRAINED", {{"device", device}}});
}

uint64_t CapacityOf(const Policy& policy, const std::string& device) {
  if (device == kHostDevice) return policy.host_budget;
  const auto found = policy.device_bytes.find(device);
  return found == policy.device_bytes.end() ? 0 : found->second;
}

uint64_t QuotaOf(const Ledger& ledger, const Policy& policy,
                 const std::string& tenant, const std::string& device) {
  if (!policy.device_bytes.contains(device)) return 0;
  if (const Id set = ledger.FindQuota(tenant, device); set != 0) {
    return ledger.Find(set)->quota().bytes();
  }
  const std::map<std::string, Size>& quotas = policy.For(tenant).quotas;
  auto quota = quotas.find(device);
  if (quota == quotas.end()) quota = quotas.find(KindOf(device));
  return quota == quotas.end()
             ? CapacityOf(policy, device)
             : quota->second.Of(policy.device_bytes.at(device));
}

std::set<std::string> KnownTenants(const Ledger& ledger, const Policy& policy) {
  std::set<std::string> tenants;
  for (const auto& entry : policy.tenants) tenants.insert(entry.first);
  for (const auto& entry : ledger.tenants()) tenants.insert(entry.first);
  for (const auto& entry : ledger.quotas()) tenants.insert(entry.first.first);
  return tenants;
}

std::vector<std::string> DevicesOf(const Ledger& ledger, const Policy& policy,
                                   const std::string& tenant) {
  std::vector<std::string> devices;
  for (const auto& [device, bytes] : policy.device_bytes) {
    if (ledger.UsageOf(tenant).BytesOn(device) > 0 ||
        CheckDeviceAllowed(policy, tenant, device).ok()) {
      devices.push_back(device);
    }
  }
  return devices;
}

absl::Status CheckRoom(const Ledger& ledger, const Policy& policy,
                       const std::string& tenant, const std::string& device,
                       uint64_t bytes, uint64_t segments) {
  RETURN_IF_ERROR(CheckDeviceExists(policy, device));
  RETURN_IF_ERROR(CheckNotDraining(ledger, device));
  const auto refusal = [&](const char* reason, const std::string& limit_name,
                           uint64_t used, uint64_t limit,
                           const std::string& remedy) {
    return WithDetail(
        absl::ResourceExhaustedError(absl::StrFormat(
            "%s more does not fit in %s of %s, of which %s is in use; delete "
            "a pool (see `gpumemctl pools`)%s",
            FormatBytes(bytes), limit_name, FormatBytes(limit),
            FormatBytes(used), remedy)),
        {reason,
         {{"tenant", tenant},
          {"device", device},
          {"requestedBytes", std::to_string(bytes)},
          {"usedBytes", std::to_string(used)},
          {"limitBytes", std::to_string(limit)}}});
  };
  const uint64_t capacity = CapacityOf(policy, device);
  if (const uint64_t used = ledger.total().BytesOn(device);
      Exceeds(used, bytes, capacity)) {
    return device == kHostDevice
               ? refusal("HOST_BUDGET_EXCEEDED", "the host budget", used,
                         capacity, " or raise `host_budget`")
               : refusal("DEVICE_FULL", device + "'s memory", used, capacity,
                         " or put one to sleep");
  }
  const Usage& usage = ledger.UsageOf(tenant);
  if (const uint64_t quota = QuotaOf(ledger, policy, tenant, device);
      Exceeds(usage.BytesOn(device), bytes, quota)) {
    return refusal("QUOTA_EXCEEDED",
                   absl::StrFormat("tenant %s's quota on %s", tenant, device),
                   usage.BytesOn(device), quota,
                   " or raise it with `gpumemctl quota`");
  }
  RETURN_IF_ERROR(CheckNodeSegments(ledger, policy, segments));
  return CheckCount(tenant, "segments", usage.segments, segments,
                    policy.For(tenant).max_segments, "max_segments");
}

absl::Status CheckNodeSegments(const Ledger& ledger, const Policy& policy,
                               uint64_t more) {
  if (!Exceeds(ledger.total().segments, more, policy.max_segments)) {
    return absl::OkStatus();
  }
  return WithDetail(
      absl::ResourceExhaustedError(absl::StrFormat(
          "the node has reached its limit of %d segments; delete a pool, or "
          "raise the daemon's limit on descriptors",
          policy.max_segments)),
      {"NODE_LIMIT_REACHED", {{"limit", std::to_string(policy.max_segments)}}});
}

absl::Status CheckRecordRoom(const Ledger& ledger, const Change& change) {
  for (const ledger::Record& record : change.put()) {
    if (!record.has_pool() && !record.has_batch()) continue;
    const std::string& tenant =
        record.has_pool() ? record.pool().tenant()
                          : ledger.FindPool(record.batch().pool())->tenant();
    // The small edits of a pool's life, as its sleep, must always be possible.
    constexpr uint64_t kSmallEdit = 2048;
    const ledger::Record* old = ledger.Find(record.id());
    const uint64_t before = old == nullptr ? 0 : RecordBytes(*old) + kSmallEdit;
    const uint64_t after = std::max(before, RecordBytes(record));
    if (!Exceeds(ledger.UsageOf(tenant).record_bytes, after - before,
                 kMaxTenantRecordBytes)) {
      continue;
    }
    return WithDetail(
        absl::ResourceExhaustedError(absl::StrFormat(
            "the records of tenant %s's tensors and labels would take more "
            "than %s of the daemon's memory; delete a pool, or use fewer",
            tenant, FormatBytes(kMaxTenantRecordBytes))),
        {record.has_batch() ? "TOO_MANY_TENSORS" : "TOO_MANY_LABELS",
         {{"tenant", tenant}}});
  }
  return absl::OkStatus();
}

absl::Status CheckCount(const std::string& tenant, const std::string& what,
                        uint64_t count, uint64_t more, uint64_t limit,
                        const std::string& key) {
  if (!Exceeds(count, more, limit)) return absl::OkStatus();
  return WithDetail(
      absl::ResourceExhaustedError(absl::StrFormat(
          "tenant %s has reached its limit of %d %s; give some up, or raise "
          "`%s`",
          tenant, limit, what, key)),
      {"TENANT_LIMIT_REACHED",
       {{"tenant", tenant}, {"key", key}, {"limit", std::to_string(limit)}}});
}

Change PlanQuota(const Ledger& ledger, const std::string& tenant,
                 const std::string& device, std::optional<uint64_t> bytes) {
  Change change;
  const Id id = ledger.FindQuota(tenant, device);
  if (bytes) {
    ledger::Quota& quota =
        *Put(change, ledger, id != 0 ? id : ledger.NewId()).mutable_quota();
    quota.set_tenant(tenant);
    quota.set_device(device);
    quota.set_bytes(*bytes);
  } else if (id != 0) {
    change.add_erase(id);
  }
  return change;
}

Change PlanDrain(const Ledger& ledger, const std::string& device,
                 bool draining) {
  Change change;
  const Id id = ledger.FindDrain(device);
  if (draining && id == 0) {
    Put(change, ledger, ledger.NewId()).mutable_drain()->set_device(device);
  } else if (!draining && id != 0) {
    change.add_erase(id);
  }
  return change;
}

}  // namespace gpumemd
