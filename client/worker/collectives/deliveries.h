#ifndef GPUMEMD_CLIENT_WORKER_COLLECTIVES_DELIVERIES_H_
#define GPUMEMD_CLIENT_WORKER_COLLECTIVES_DELIVERIES_H_

#include <cstdint>
#include <limits>
#include <span>
#include <vector>

#include "gpumemd/communicator.h"

namespace gpumemd {

// Counts for each peer the calls that send it data, and those that have
// received its data, for Receipts. A collective counts both ways for every
// peer.
class Deliveries {
 public:
  // No peer reaches this count, so only its own closing answers it.
  static constexpr uint64_t kUncounted = std::numeric_limits<uint64_t>::max();

  explicit Deliveries(int size) : sent_(size), received_(size) {}

  // A graph's replays cannot be counted. That matters only for a `captured`
  // call that can end on this rank before its peer has begun it.
  void Started(const Collective& call, bool captured);
  void Finished(const Collective& call);

  std::span<const uint64_t> sent() const { return sent_; }
  std::span<const uint64_t> received() const { return received_; }

 private:
  std::vector<uint64_t> sent_;
  std::vector<uint64_t> received_;
};

}  // namespace gpumemd

#endif  // GPUMEMD_CLIENT_WORKER_COLLECTIVES_DELIVERIES_H_
