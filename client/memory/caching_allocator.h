#ifndef GPUMEMD_CLIENT_MEMORY_CACHING_ALLOCATOR_H_
#define GPUMEMD_CLIENT_MEMORY_CACHING_ALLOCATOR_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/node_hash_map.h"
#include "absl/status/statusor.h"
#include "gpumemd/pool.h"
#include "platform/local_device.h"

namespace gpumemd {

// Where an allocator gets its memory.
class SegmentSource {
 public:
  struct Extent {
    uint64_t id = 0;
    char* data = nullptr;
    uint64_t bytes = 0;
  };

  virtual ~SegmentSource() = default;
  // At least `bytes`.
  virtual absl::StatusOr<Extent> Create(uint64_t bytes) = 0;
  // Waits for the work that may use it.
  virtual absl::Status Delete(uint64_t id) = 0;
};

// Splits segments into blocks, best fit first. Each segment serves one stream,
// so a freed block can be reused without waiting. It is first kept whole for a
// request of its own size, as the next iteration will make; such blocks are
// merged with their neighbours only when a request finds none. Thread-safe. The
// methods are those of Pool.
class CachingAllocator {
 public:
  using Marker =
      std::function<absl::StatusOr<std::unique_ptr<StreamMark>>(Stream)>;

  CachingAllocator(SegmentSource& source, Marker mark)
      : source_(source), mark_(std::move(mark)) {}

  absl::StatusOr<void*> Allocate(uint64_t bytes, Stream stream);
  absl::Status Free(void* data);
  absl::Status RecordStream(void* data, Stream stream);
  absl::Status Trim();
  AllocatorStats Stats() const;

 private:
  enum class State { kInUse, kWaiting, kWhole, kFree };

  struct Block {
    char* data = nullptr;
    uint64_t bytes = 0;
    uint64_t segment = 0;
    Stream stream = nullptr;
    // Small blocks get segments of their own, or they would pin large ones.
    bool small = false;
    State state = State::kFree;
    // Its neighbours in the segment.
    Block* before = nullptr;
    Block* after = nullptr;
    // The next whole block of its stream and size.
    Block* next_whole = nullptr;
    // While in use: its entry in `whole_`, if `epoch` is still current.
    Block** first_whole = nullptr;
    uint64_t epoch = 0;
    std::vector<Stream> other_streams;
    std::vector<std::unique_ptr<StreamMark>> marks;
  };

  // Ties go to the older segment, not the lower one, so that ranks which make
  // the same calls get the same places, as symmetric windows need.
  using FreeKey = std::tuple<Stream, bool, uint64_t, uint64_t, char*>;
  static FreeKey KeyOf(const Block& block) {
    return {block.stream, block.small, block.bytes, block.segment, block.data};
  }

  // These need `mutex_`.
  Block* FindInUse(void* data);
  absl::StatusOr<Block*> Carve(uint64_t bytes, Stream stream);
  absl::StatusOr<Block*> AddSegment(uint64_t bytes, Stream stream, bool small);
  void KeepWhole(Block& block);
  void MergeIdleBlocks();
  void Merge(Block* block);
  absl::Status DeleteIdleSegments();

  SegmentSource& source_;
  const Marker mark_;
  mutable std::mutex mutex_;
  AllocatorStats stats_;
  absl::flat_hash_map<void*, std::unique_ptr<Block>> blocks_;
  absl::node_hash_map<std::pair<Stream, uint64_t>, Block*> whole_;
  // Rises when `whole_` is cleared.
  uint64_t epoch_ = 1;
  std::set<FreeKey> free_;
  std::vector<Block*> waiting_;
};

}  // namespace gpumemd

#endif  // GPUMEMD_CLIENT_MEMORY_CACHING_ALLOCATOR_H_
