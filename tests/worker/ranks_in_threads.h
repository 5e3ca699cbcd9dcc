#ifndef GPUMEMD_TESTS_WORKER_RANKS_IN_THREADS_H_
#define GPUMEMD_TESTS_WORKER_RANKS_IN_THREADS_H_

#include <cstdlib>
#include <filesystem>
#include <functional>
#include <future>
#include <string>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "gpumemd/communicator.h"
#include "tests/worker/device_test.h"

namespace gpumemd {

// Calls `body` with the options of a group that has not met before.
inline void WithRendezvous(
    int size, const std::function<void(CommunicatorOptions)>& body) {
  std::string directory = ::testing::TempDir() + "rendezvous-XXXXXX";
  ASSERT_NE(mkdtemp(directory.data()), nullptr);
  const absl::Cleanup remove = [&] { std::filesystem::remove_all(directory); };
  body({.size = size,
        .rendezvous_directory = directory,
        .timeout = absl::Seconds(60)});
}

// Runs `body` once for each rank of a new Gloo group, all at once.
inline void OnRanks(int size, const std::function<void(Communicator&)>& body) {
  WithRendezvous(size, [&](CommunicatorOptions options) {
    std::vector<std::future<void>> ranks;
    for (; options.rank < size; ++options.rank) {
      ranks.push_back(std::async(std::launch::async, [options, &body] {
        Communicator group =
            Must(Communicator::Create(Device::Host(), options));
        body(group);
      }));
    }
    for (std::future<void>& rank : ranks) rank.get();
  });
}

}  // namespace gpumemd

#endif  // GPUMEMD_TESTS_WORKER_RANKS_IN_THREADS_H_
