#include "daemon/ctl/tables.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "daemon/ctl/display.h"
#include "daemon/ledger/job_pools.h"
#include "daemon/ledger/names.h"
#include "platform/text.h"
#include "proto/times.h"
#include "proto/validation.h"

namespace gpumemd {
namespace {

// Shortens the UUIDs of one table, unless two would then look alike.
class DeviceLabels {
 public:
  void Add(const std::string& device) {
    by_start_[StartOf(device)].insert(device);
  }
  std::string For(const std::string& device) const {
    const auto found = by_start_.find(StartOf(device));
    return found == by_start_.end() || found->second.size() > 1 ? device
                                                                : found->first;
  }

 private:
  static std::string StartOf(const std::string& device) {
    return device.substr(0, std::size("GPU-01234567") - 1);
  }

  std::map<std::string, std::set<std::string>> by_start_;
};

// The first few, and how many more there are.
std::string JoinFew(std::vector<std::string> items) {
  constexpr size_t kShown = 3;
  if (items.size() > kShown + 1) {
    items[kShown] = absl::StrFormat("%d more", items.size() - kShown);
    items.resize(kShown + 1);
  }
  return absl::StrJoin(items, ", ");
}

std::string StateOf(const v1::Pool& pool) {
  std::string state = pool.state() == v1::POOL_STATE_AWAKE    ? "awake"
                      : pool.state() == v1::POOL_STATE_ASLEEP ? "asleep"
                                                              : "discarded";
  if (pool.durable()) state += ",durable";
  if (pool.deleted()) state += ",deleted";
  if (!pool.suspect().empty()) state += ",SUSPECT";
  return state;
}

std::string PidOf(const v1::Holder& holder) {
  return holder.pid() > 0 ? std::to_string(holder.pid()) : "?";
}

std::string HoldersOf(const v1::Pool& pool) {
  if (pool.holders().empty()) {
    if (!pool.has_idle_time()) return "waits for its GPU";
    return "idle for " + FormatAge(absl::Now() - FromProto(pool.idle_time()));
  }
  std::vector<std::string> holders;
  for (const v1::Holder& holder : pool.holders()) {
    holders.insert(
        holder.writer() ? holders.begin() : holders.end(),
        absl::StrFormat("%s %s (%s)", PidOf(holder), holder.command(),
                        holder.writer() ? "writer" : "reader"));
  }
  return JoinFew(std::move(holders));
}

std::string SafeStepOf(const v1::Pool& pool) {
  if (!pool.has_safe_step()) return "";
  const v1::SafeStep& safe = pool.safe_step();
  return absl::StrFormat(
      "%d (%s ago)", safe.step(),
      FormatAge(absl::Now() - FromProto(safe.commit_time())));
}

}  // namespace

std::string DeviceTable(const v1::ListDevicesResponse& devices) {
  Table table(
      {"DEVICE", "INDEX", "MODEL", "USED", "OF", "USAGE", "SPARE", "STATE"});
  DeviceLabels labels;
  for (const v1::Device& device : devices.devices())
    labels.Add(IdOf(device.name()));
  for (const v1::Device& device : devices.devices()) {
    table.Add({labels.For(IdOf(device.name())),
               device.has_index() ? std::to_string(device.index()) : "",
               device.model(), FormatBytes(device.used_bytes()),
               FormatBytes(device.capacity_bytes()),
               UsageBar(device.used_bytes(), device.capacity_bytes()),
               FormatBytes(device.spare_bytes()),
               !device.draining()        ? "serving"
               : device.used_bytes() > 0 ? "draining"
                                         : "drained"});
  }
  return table.Render();
}

std::string TenantTable(const v1::ListTenantsResponse& tenants) {
  const auto of = [](uint32_t count, uint32_t limit) {
    return absl::StrFormat("%d/%d", count, limit);
  };
  Table table({"TENANT", "DEVICE", "USED", "QUOTA", "USAGE", "POOLS",
               "SEGMENTS", "CLIENTS", "RECORDS"});
  DeviceLabels labels;
  for (const v1::Tenant& tenant : tenants.tenants()) {
    for (const auto& usage : tenant.usage()) labels.Add(usage.device());
  }
  for (const v1::Tenant& tenant : tenants.tenants()) {
    // A tenant without a device gets a row too.
    for (int i = 0; i < std::max(tenant.usage_size(), 1); ++i) {
      const v1::Tenant::Usage usage =
          i < tenant.usage_size() ? tenant.usage(i) : v1::Tenant::Usage();
      table.Add({IdOf(tenant.name()), labels.For(usage.device()),
                 FormatBytes(usage.used_bytes()),
                 FormatBytes(usage.quota_bytes()),
                 UsageBar(usage.used_bytes(), usage.quota_bytes()),
                 of(tenant.pool_count(), tenant.pool_limit()),
                 of(tenant.segment_count(), tenant.segment_limit()),
                 of(tenant.connection_count(), tenant.connection_limit()),
                 FormatBytes(tenant.record_bytes()) + "/" +
                     FormatBytes(tenant.record_limit_bytes())});
    }
  }
  return table.Render();
}

std::string PoolTable(std::span<const v1::Pool* const> pools) {
  const bool with_jobs = std::ranges::any_of(pools, [](const v1::Pool* pool) {
    return JobMemberOf(*pool).has_value();
  });
  // Only jobs fill the last column but one.
  const auto columns = [with_jobs](std::vector<std::string> cells) {
    if (!with_jobs) cells.erase(cells.end() - 2);
    return cells;
  };
  Table table(columns({"POOL", "TENANT", "DEVICE", "SIZE", "TENSORS", "STATE",
                       "SAFE STEP", "HOLDERS"}));
  DeviceLabels labels;
  for (const v1::Pool* pool : pools) labels.Add(pool->device());
  std::string notes;
  for (const v1::Pool* pool : pools) {
    const std::string id(PoolId(pool->name()));
    table.Add(columns(
        {id, TenantOfPool(pool->name()), labels.For(pool->device()),
         FormatBytes(pool->size_bytes()), std::to_string(pool->tensor_count()),
         StateOf(*pool), SafeStepOf(*pool), HoldersOf(*pool)}));
    if (!pool->suspect().empty()) {
      absl::StrAppendFormat(&notes, "%s may be damaged: %s\n", Quote(id),
                            Printable(pool->suspect()));
    }
  }
  return table.Render() + notes;
}

std::string ProcessTable(const v1::ListPoolsResponse& pools, size_t most) {
  struct Process {
    const v1::Holder* holder = nullptr;
    uint64_t bytes = 0;
    std::vector<std::string> pools;
    const v1::Pool* last_pool = nullptr;
  };
  std::map<std::tuple<int, std::string, std::string>, Process> by_key;
  for (const v1::Pool& pool : pools.pools()) {
    for (const v1::Holder& holder : pool.holders()) {
      Process& process =
          by_key[{holder.pid(), holder.tenant(), holder.command()}];
      // It may read a pool that it writes.
      if (std::exchange(process.last_pool, &pool) == &pool) continue;
      process.holder = &holder;
      if (!holder.asleep()) process.bytes += pool.size_bytes();
      process.pools.emplace_back(PoolId(pool.name()));
    }
  }
  if (by_key.empty()) return "";
  std::vector<const Process*> processes;
  processes.reserve(by_key.size());
  for (const auto& [key, process] : by_key) processes.push_back(&process);
  std::ranges::stable_sort(processes, std::greater(), &Process::bytes);
  processes.resize(std::min(processes.size(), most));
  Table table({"PID", "UID", "COMMAND", "TENANT", "HOLDS", "POOLS"});
  for (const Process* process : processes) {
    const v1::Holder& holder = *process->holder;
    table.Add({PidOf(holder), std::to_string(holder.uid()), holder.command(),
               holder.tenant(), FormatBytes(process->bytes),
               JoinFew(process->pools)});
  }
  const size_t more = by_key.size() - processes.size();
  return table.Render() +
         (more == 0 ? "" : absl::StrFormat("and %d more\n", more));
}

std::string TensorTable(const v1::ListTensorsResponse& tensors) {
  Table table({"TENSOR", "DTYPE", "SHAPE", "SIZE", "SEGMENT", "OFFSET"});
  for (const v1::Tensor& tensor : tensors.tensors()) {
    const absl::StatusOr<uint64_t> bytes = TensorBytes(
        tensor.name(), tensor.dtype(), tensor.shape(), tensor.strides());
    table.Add({tensor.name(), std::string(DataTypeOf(tensor.dtype()).name),
               "[" + absl::StrJoin(tensor.shape(), ", ") + "]",
               bytes.ok() ? FormatBytes(*bytes) : "",
               std::to_string(tensor.segment()),
               std::to_string(tensor.offset())});
  }
  return table.Render();
}

std::string GpuTroubles(const v1::Node& node) {
  std::string text;
  if (node.awaits_gpus()) {
    text = "NOT READY: waiting for the GPUs, whose pools are kept: " +
           Printable(node.no_gpu_reason()) + "\n";
  }
  for (const std::string& gpu : node.unserved_gpus()) {
    text += "not served: " + Printable(gpu) + "\n";
  }
  return text;
}

}  // namespace gpumemd
