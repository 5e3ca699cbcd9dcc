#ifndef GPUMEMD_CLIENT_WORKER_CHECKPOINT_HEAP_H_
#define GPUMEMD_CLIENT_WORKER_CHECKPOINT_HEAP_H_

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "gpumemd/pool.h"

namespace gpumemd::checkpoint {

// A tensor of a pool, used as plain memory. It is in use while anyone holds it.
using Chunk = std::shared_ptr<const Tensor>;

inline char* DataOf(const Chunk& chunk) {
  return chunk != nullptr ? static_cast<char*>(chunk->data()) : nullptr;
}

// Hands out a pool's tensors, and hands them out again once they are let go,
// since a pool never deletes one. Nothing stores which are in use: a successor
// holds those that its commits name. Thread-safe.
class Heap {
 public:
  struct Request {
    uint64_t bytes = 0;
    // The length of a new chunk, if that is more: for what is likely to grow.
    uint64_t capacity = 0;
    // Optional. A new chunk takes this name and, if it fits, this form; a free
    // one of that name is preferred.
    TensorSpec like;
  };

  // Of those `tensors` of `pool` whose names start with `prefix`, as new ones
  // will that have no name of their own.
  Heap(Pool pool, std::string prefix, std::span<const Tensor> tensors);

  // Calls the daemon once at most. The contents are undefined.
  absl::StatusOr<std::vector<Chunk>> Allocate(
      std::span<const Request> requests);
  // Null unless a chunk of at least `bytes` is free.
  Chunk TakeFree(uint64_t bytes);
  // How much of that Allocate would have to ask the daemon for.
  uint64_t MissingBytes(std::span<const Request> requests);

  // Whether in use or not. Null if there is none of that name.
  Chunk Find(std::string_view name);
  std::vector<Chunk> All();

 private:
  std::vector<Chunk> Reuse(std::span<const Request> requests);

  Pool pool_;
  const std::string prefix_;
  std::mutex mutex_;
  std::map<std::string, Chunk, std::less<>> chunks_;
};

}  // namespace gpumemd::checkpoint

#endif  // GPUMEMD_CLIENT_WORKER_CHECKPOINT_HEAP_H_
