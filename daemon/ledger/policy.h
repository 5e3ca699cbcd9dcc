#ifndef GPUMEMD_DAEMON_LEDGER_POLICY_H_
#define GPUMEMD_DAEMON_LEDGER_POLICY_H_

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>

namespace gpumemd {

// In a tenant's devices and quotas: every GPU that is not named itself.
inline constexpr char kAnyGpu[] = "gpu";

// What one tenant's records may cost the node; see RecordBytes.
inline constexpr uint64_t kMaxTenantRecordBytes = uint64_t{1} << 30;

// A number of bytes, or a share of a device.
struct Size {
  uint64_t bytes = 0;
  double fraction = 0;

  uint64_t Of(uint64_t total) const {
    return bytes + static_cast<uint64_t>(fraction * static_cast<double>(total));
  }
  friend bool operator==(const Size&, const Size&) = default;
};

struct TenantPolicy {
  // "host", kAnyGpu or UUIDs. Unset allows all.
  std::optional<std::set<std::string>> devices;
  // By the same names. A device without one can be filled.
  std::map<std::string, Size> quotas;
  uint32_t max_pools = 4096;
  uint32_t max_segments = 16384;
  // Client processes, and connections to each of the two sockets.
  uint32_t max_connections = 1024;

  friend bool operator==(const TenantPolicy&, const TenantPolicy&) = default;
};

// The limits that decisions obey.
struct Policy {
  TenantPolicy defaults;
  std::map<std::string, TenantPolicy> tenants;
  // The size of each device that is served.
  std::map<std::string, uint64_t> device_bytes;
  // Why a GPU may be absent from those, with the remedy; empty if unknown.
  std::string absence;
  uint64_t host_budget = 0;
  // For the whole node, so that no holder of descriptors runs out.
  uint64_t max_segments = 0;
  uint64_t max_processes = 0;

  const TenantPolicy& For(const std::string& tenant) const {
    const auto found = tenants.find(tenant);
    return found == tenants.end() ? defaults : found->second;
  }
};

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_LEDGER_POLICY_H_
