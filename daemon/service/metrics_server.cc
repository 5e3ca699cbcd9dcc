#include "daemon/service/metrics_server.h"

#include <netinet/in.h>
#include <prometheus/collectable.h>
#include <prometheus/exposer.h>
#include <prometheus/metric_family.h>

#include <map>
#include <vector>

#include "absl/strings/str_format.h"
#include "daemon/ledger/names.h"
#include "daemon/ledger/quota.h"
#include "daemon/node/job_progress.h"
#include "platform/files.h"
#include "proto/times.h"

namespace gpumemd {
namespace {

using Labels = std::vector<prometheus::ClientMetric::Label>;

// The samples of one scrape.
class Samples {
 public:
  // A name that ends in _total is a counter's.
  template <typename Number>
  void Add(const std::string& name, const char* help, Labels labels,
           Number value) {
    prometheus::MetricFamily& family = families_[name];
    family.name = "gpumemd_" + name;
    family.help = help;
    family.type = name.ends_with("_total") ? prometheus::MetricType::Counter
                                           : prometheus::MetricType::Gauge;
    prometheus::ClientMetric& metric = family.metric.emplace_back();
    metric.label = std::move(labels);
    metric.counter.value = metric.gauge.value = static_cast<double>(value);
  }

  std::vector<prometheus::MetricFamily> Take() {
    std::vector<prometheus::MetricFamily> families;
    families.reserve(families_.size());
    for (auto& entry : families_) families.push_back(std::move(entry.second));
    return families;
  }

 private:
  std::map<std::string, prometheus::MetricFamily> families_;
};

void AddNode(Node& node, Samples& samples) {
  const Usage& total = node.ledger().total();
  samples.Add("build_info", "Always 1.", {{"version", GPUMEMD_VERSION}}, 1);
  samples.Add("start_time_seconds", "When this daemon started.", {},
              absl::ToUnixSeconds(node.start_time()));
  samples.Add("ready", "0 while CUDA does not start on the node's GPUs.", {},
              node.ready());
  samples.Add("clients", "Client processes.", {}, total.processes);
  samples.Add("segments", "Segments of all pools.", {}, total.segments);
  samples.Add("segments_limit", "The most segments that the node can hold.", {},
              node.policy().max_segments);
  samples.Add("lost_pools", "Pools that were gone when this daemon started.",
              {}, node.lost_pools().size());
  samples.Add("orphan_segments", "Segments that no record explains.", {},
              node.ledger().orphans().size());
  samples.Add("keeper_standalone",
              "1 while a keeper started with --keeper holds the pools.", {},
              node.vault().store().standalone);
  // A counter that first appears as 1 shows no increase, and alerts nobody.
  std::map<std::string, uint64_t> counts = node.events().counts();
  for (const char* kind :
       {"CONFIG_REFUSED", "GPU_FAULT", "IDLE_SLEEP_FAILED", "KEEPER_FAILED",
        "KEEPER_REPLACED", "LEDGER_WRITE_FAILED", "POOL_SUSPECT",
        "TENANT_UNREACHABLE"}) {
    counts.emplace(kind, 0);
  }
  for (const auto& [kind, count] : counts) {
    samples.Add("events_total", "Events since this daemon started.",
                {{"kind", kind}}, count);
  }
}

void AddDevices(Node& node, Samples& samples) {
  constexpr std::pair<v1::PoolState, const char*> kStates[] = {
      {v1::POOL_STATE_AWAKE, "awake"},
      {v1::POOL_STATE_ASLEEP, "asleep"},
      {v1::POOL_STATE_DISCARDED, "discarded"}};
  struct Counts {
    std::map<v1::PoolState, uint64_t> pools;
    uint64_t suspects = 0;
    uint64_t idle_bytes = 0;
  };
  const Ledger& ledger = node.ledger();
  std::map<std::string, Counts> by_device;
  for (const auto& [id, pool] : ledger.pools()) {
    Counts& counts = by_device[pool.device()];
    ++counts.pools[pool.resource().state()];
    if (!pool.resource().suspect().empty()) ++counts.suspects;
    if (pool.awake() && pool.leases.empty()) counts.idle_bytes += pool.bytes;
  }
  for (const auto& [device, backend] : node.backends()) {
    // DCGM's name for it, so that queries can join the two.
    const Labels labels = {{"UUID", device}};
    Counts& counts = by_device[device];
    samples.Add("device_capacity_bytes", "What pools may use in all.", labels,
                CapacityOf(node.policy(), device));
    samples.Add("device_used_bytes", "What pools use.", labels,
                ledger.total().BytesOn(device));
    samples.Add("device_idle_bytes", "In awake pools that no process holds.",
                labels, counts.idle_bytes);
    samples.Add("device_spare_bytes", "Allocated ahead of need.", labels,
                backend->spare_bytes());
    samples.Add("device_draining", "1 while it refuses new memory.", labels,
                ledger.FindDrain(device) != 0);
    samples.Add("suspect_pools", "Pools that a GPU fault may have damaged.",
                labels, counts.suspects);
    for (const auto& [state, name] : kStates) {
      samples.Add("pools", "Pools, by device and state.",
                  {{"UUID", device}, {"state", name}}, counts.pools[state]);
    }
  }
}

void AddTenants(Node& node, Samples& samples) {
  const Policy& policy = node.policy();
  for (const std::string& tenant : KnownTenants(node.ledger(), policy)) {
    const Usage& usage = node.ledger().UsageOf(tenant);
    const Labels labels = {{"tenant", tenant}};
    samples.Add("tenant_pools", "A tenant's pools.", labels, usage.pools);
    samples.Add("tenant_segments", "A tenant's segments.", labels,
                usage.segments);
    samples.Add("tenant_clients", "A tenant's processes.", labels,
                usage.processes);
    for (const std::string& device : DevicesOf(node.ledger(), policy, tenant)) {
      const Labels both = {{"tenant", tenant}, {"UUID", device}};
      samples.Add("tenant_used_bytes", "What a tenant is charged with.", both,
                  usage.BytesOn(device));
      samples.Add("tenant_quota_bytes", "What a tenant may use.", both,
                  QuotaOf(node.ledger(), policy, tenant, device));
    }
  }
}

// Users can make any number of names, so no other label holds one, and a tenant
// gets series for only so many jobs, the running ones first.
void AddJobs(const std::map<std::string, JobProgress>& jobs, Samples& samples) {
  constexpr int kMaxJobsPerTenant = 64;
  std::map<std::string, int> counts;
  for (const bool running : {true, false}) {
    for (const auto& [name, job] : jobs) {
      const std::string tenant = TenantOfPool(name);
      if (job.running != running || ++counts[tenant] > kMaxJobsPerTenant) {
        continue;
      }
      // Prometheus keeps the label `job` for the target that it scrapes.
      const Labels labels = {{"tenant", tenant},
                             {"job_name", std::string(PoolId(name))}};
      samples.Add("job_running", "1 while a process writes the job's pools.",
                  labels, running);
      if (!job.safe_step) continue;
      samples.Add("job_safe_step",
                  "The newest step that survives the job's death.", labels,
                  job.safe_step->step());
      samples.Add("job_safe_step_age_seconds",
                  "How long ago that step was committed.", labels,
                  absl::ToDoubleSeconds(
                      absl::Now() - FromProto(job.safe_step->commit_time())));
    }
  }
}

class NodeMetrics final : public prometheus::Collectable {
 public:
  explicit NodeMetrics(Node& node) : node_(node) {}

  std::vector<prometheus::MetricFamily> Collect() const override {
    Samples samples;
    Node::Lock lock = node_.Acquire();
    AddNode(node_, samples);
    AddDevices(node_, samples);
    AddTenants(node_, samples);
    AddJobs(ReadJobProgress(node_, lock), samples);
    return samples.Take();
  }

 private:
  Node& node_;
};

// Ends this process's TCP sockets on `port`, and leaves them to their owner.
void HangUpOn(int port) {
  for (const std::string& name : ListDirectory("/proc/self/fd")) {
    const int socket = std::stoi(name);
    // IPv4's address has its family and port in the same places.
    sockaddr_in6 address{};
    socklen_t size = sizeof(address);
    if (getsockname(socket, reinterpret_cast<sockaddr*>(&address), &size) ==
            0 &&
        (address.sin6_family == AF_INET || address.sin6_family == AF_INET6) &&
        ntohs(address.sin6_port) == port) {
      shutdown(socket, SHUT_RDWR);
    }
  }
}

// Takes the node's lock, so that a daemon which is stuck does not pass.
class Readiness final : public prometheus::Collectable {
 public:
  explicit Readiness(Node& node) : node_(node) {}

  std::vector<prometheus::MetricFamily> Collect() const override {
    const Node::Lock lock = node_.Acquire();
    return {};
  }

 private:
  Node& node_;
};

struct Server final : MetricsServer {
  Server(Node& node, const std::string& address)
      : metrics(std::make_shared<NodeMetrics>(node)),
        readiness(std::make_shared<Readiness>(node)),
        // A caller that stalls holds a thread for so long.
        exposer({"listening_ports", address, "num_threads", "4",
                 "request_timeout_ms", "3000"}) {
    exposer.RegisterCollectable(metrics);
  }

  // Its threads would otherwise look up only every two seconds, while the next
  // daemon waits.
  ~Server() override {
    for (const int port : exposer.GetListeningPorts()) HangUpOn(port);
  }

  void SetReady() override {
    if (!std::exchange(ready, true))
      exposer.RegisterCollectable(readiness, "/ready");
  }

  const std::shared_ptr<NodeMetrics> metrics;
  const std::shared_ptr<Readiness> readiness;
  bool ready = false;
  prometheus::Exposer exposer;
};

}  // namespace

absl::StatusOr<std::unique_ptr<MetricsServer>> MetricsServer::Start(
    Node& node, const std::string& address) {
  try {
    return std::make_unique<Server>(node, address);
  } catch (const std::runtime_error&) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "cannot serve metrics on %s; give [metrics] an address of this machine "
        "and a free port",
        address));
  }
}

}  // namespace gpumemd
