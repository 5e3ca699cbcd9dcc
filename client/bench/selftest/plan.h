#ifndef GPUMEMD_CLIENT_BENCH_SELFTEST_PLAN_H_
#define GPUMEMD_CLIENT_BENCH_SELFTEST_PLAN_H_

#include <cstdint>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "gpumemd/device.h"

namespace gpumemd::selftest {

using Json = nlohmann::ordered_json;

// What all processes of one self-test know.
struct Settings {
  // How long a durable pool outlasts a supervisor that could not clean up.
  absl::Duration Ttl() const { return 2 * timeout; }

  // Random, and at the start of the name of each pool, job and group.
  std::string prefix;
  uint64_t bytes = 0;      // Of each buffer.
  absl::Duration timeout;  // For each request.
};

// How NCCL is made to accept several ranks on one GPU.
enum class Sharing {
  kNone,
  kAsPeers,
  kAsNodes,  // They seem to be on separate nodes, and talk through sockets.
};

// What the supervisor has chosen for this node.
struct Plan {
  Device DeviceOf(int rank) const { return devices[rank % devices.size()]; }

  Settings settings;
  std::vector<Device> devices = {Device::Host()};
  int ranks = 0;
  int nccl_version = 0;  // Such as 22809; 0 without NCCL or a GPU.
  Sharing sharing = Sharing::kNone;
};

}  // namespace gpumemd::selftest

#endif  // GPUMEMD_CLIENT_BENCH_SELFTEST_PLAN_H_
