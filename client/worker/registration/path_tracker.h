#ifndef GPUMEMD_CLIENT_WORKER_REGISTRATION_PATH_TRACKER_H_
#define GPUMEMD_CLIENT_WORKER_REGISTRATION_PATH_TRACKER_H_

#include <array>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "gpumemd/registration.h"

namespace gpumemd {

// Tells from the lines of NCCL's log how each registered range was moved.
//
// Every rank logs each call with its buffers, and each use of a registration
// with peers, NVLS or the network; so a call on a plain buffer without such a
// line was staged. Only rank 0 logs the choice of kernel, and without an
// address, so that is matched by collective and size. Not thread-safe.
class PathTracker {
 public:
  struct Range {
    void* comm = nullptr;
    void* data = nullptr;
    uint64_t bytes = 0;
    bool window = false;
    int rank = 0;
  };

  // Ranges that are added again share a history, until the last is removed.
  void Add(const Range& range);
  void Remove(const Range& range);
  // Takes what follows "NCCL INFO ".
  void Feed(std::string_view message);
  // Sets the path, the counts and the reason.
  void Describe(const Range& range, BufferReport& report) const;

 private:
  static constexpr size_t kPaths =
      static_cast<size_t>(BufferPath::kSymmetric) + 1;

  // What a call leaves behind.
  struct Outcome {
    std::string collective;
    uint64_t bytes = 0;
    bool in_place = false;
    int ranks = 0;
    // Of each of the call's histories.
    std::array<BufferPath, 2> paths{};
    // Such as "RING" and "LL"; only on rank 0.
    std::string algorithm;
    std::string protocol;
    bool kernel_seen = false;
    // The registration that NCCL tried in vain, such as "NVLS".
    std::string refused;
  };

  struct Example {
    std::shared_ptr<const Outcome> outcome;
    size_t side = 0;

    bool IsOn(BufferPath path) const {
      return outcome != nullptr && outcome->paths[side] == path;
    }
  };

  struct History {
    Range range;
    int holders = 0;
    std::array<uint64_t, kPaths> calls{};
    // By path, the last call that was put there. It may have moved on since.
    std::array<Example, kPaths> examples;
    std::array<Example, kPaths> earlier_examples;
  };

  struct Call {
    std::array<uintptr_t, 2> buffers{};
    // Of each buffer, if tracked; the second is null if it is the first.
    std::array<std::shared_ptr<History>, 2> histories;
    std::shared_ptr<Outcome> outcome;
  };

  void OnCall(std::string_view message);
  void OnSymmetricKernel(std::string_view message);
  void OnOrdinaryKernel(std::string_view message);
  void OnRegistration(std::string_view message);
  std::shared_ptr<History> Find(uintptr_t comm, uintptr_t address) const;
  static void Count(Call& call, size_t side, BufferPath path);
  // Unless the call has been seen on a better one.
  static void Raise(Call& call, size_t side, BufferPath path);
  static void RaiseBoth(Call& call, BufferPath path);
  static std::string Explain(const Outcome& outcome, BufferPath path,
                             const Range& range);

  // By communicator and address.
  std::map<std::pair<uintptr_t, uintptr_t>, std::shared_ptr<History>> ranges_;
  // Newest first. A group's calls are all logged before its kernels are chosen.
  std::deque<Call> recent_;
};

}  // namespace gpumemd

#endif  // GPUMEMD_CLIENT_WORKER_REGISTRATION_PATH_TRACKER_H_
