#ifndef GPUMEMD_DAEMON_CONFIG_H_
#define GPUMEMD_DAEMON_CONFIG_H_

#include <sys/types.h>

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "daemon/ledger/policy.h"
#include "daemon/log.h"

namespace gpumemd {

struct TenantConfig {
  TenantPolicy policy;
  // Who belongs to it on the daemon's own sockets. A uid counts before a gid,
  // which is the caller's primary group.
  std::set<uid_t> uids;
  std::set<gid_t> gids;
  // If set, whoever reaches the sockets in this directory belongs to it.
  std::string socket_directory;
};

// AdminService over TCP, with mutual TLS. The last three are paths of PEM
// files.
struct AdminTcpConfig {
  std::string address;
  std::string certificate;
  std::string private_key;
  std::string client_ca;

  friend bool operator==(const AdminTcpConfig&,
                         const AdminTcpConfig&) = default;
};

struct Config {
  std::map<std::string, TenantConfig> tenants;
  // Whether any other user is served, as the tenant "uid-N" with `defaults`.
  bool admit_unlisted = true;
  TenantPolicy defaults;

  // For host pools and sleeping GPU pools together.
  Size host_budget{.fraction = 0.5};
  // After this long without a lease, a durable GPU pool goes to sleep.
  absl::Duration idle_sleep = absl::Minutes(10);
  // The sizes of the segments kept ready on each GPU, one entry for each.
  std::vector<uint64_t> spares;

  // The group that may use admin.sock besides the daemon's user.
  std::optional<gid_t> admin_group;
  std::optional<AdminTcpConfig> admin_tcp;
  // HOST:PORT for Prometheus; empty for none.
  std::string metrics_address;
  LogLevel log_level = LogLevel::kInfo;
};

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_CONFIG_H_
