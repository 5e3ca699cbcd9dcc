#ifndef GPUMEMD_CLIENT_BENCH_SELFTEST_SERVED_GPUS_H_
#define GPUMEMD_CLIENT_BENCH_SELFTEST_SERVED_GPUS_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace gpumemd::selftest {

// The UUIDs of the daemon's GPUs whose device files this process may open, in
// the order of those files. It needs neither CUDA nor the admin socket.
absl::StatusOr<std::vector<std::string>> ServedGpus();

}  // namespace gpumemd::selftest

#endif  // GPUMEMD_CLIENT_BENCH_SELFTEST_SERVED_GPUS_H_
