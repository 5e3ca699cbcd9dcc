#ifndef GPUMEMD_BENCH_NODE_CHAOS_CLIENT_H_
#define GPUMEMD_BENCH_NODE_CHAOS_CLIENT_H_

#include <atomic>
#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "gpumemd/device.h"

namespace gpumemd {

// What one client and its successors have been told, in memory that outlives
// them all.
struct Testimony {
  std::atomic<uint64_t> operations;
  // How often the pool was opened and found as promised.
  std::atomic<uint64_t> audits;
  // The pool has at least this many tensors, and at most that many.
  std::atomic<uint64_t> least;
  std::atomic<uint64_t> most;
};

// Uses the durable pool `name` at random until it is killed. Returns if a call
// fails, or the pool differs from what was acknowledged.
absl::Status RunChaosClient(const std::string& directory,
                            const std::string& name, Device device,
                            uint64_t seed, Testimony& testimony);

}  // namespace gpumemd

#endif  // GPUMEMD_BENCH_NODE_CHAOS_CLIENT_H_
