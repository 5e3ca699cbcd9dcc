#include "client/memory/caching_allocator.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "platform/status_macros.h"
#include "platform/text.h"
#include "proto/limits.h"

namespace gpumemd {
namespace {

constexpr uint64_t kAlignment = 512;
constexpr uint64_t kMiB = uint64_t{1} << 20;

bool IsSmall(uint64_t bytes) { return bytes <= kMiB; }

uint64_t SegmentSizeFor(uint64_t bytes) {
  if (IsSmall(bytes)) return 2 * kMiB;
  return bytes < 10 * kMiB ? 20 * kMiB : bytes;
}

absl::Status NotInUse(const void* data) {
  return absl::InvalidArgumentError(absl::StrFormat(
      "%p is not a block in use from this pool; pass what Allocate returned, "
      "and free it once",
      data));
}

}  // namespace

absl::StatusOr<void*> CachingAllocator::Allocate(uint64_t bytes,
                                                 Stream stream) {
  if (bytes == 0 || bytes > kMaxSegmentBytes) {
    return absl::InvalidArgumentError(
        absl::StrFormat("cannot allocate %d bytes; ask for between 1 and %s",
                        bytes, FormatBytes(kMaxSegmentBytes)));
  }
  bytes = RoundUp(bytes, kAlignment);
  const std::lock_guard lock(mutex_);
  Block* block = nullptr;
  if (const auto whole = whole_.find(std::pair(stream, bytes));
      whole != whole_.end() && whole->second != nullptr) {
    block = std::exchange(whole->second, whole->second->next_whole);
    block->first_whole = &whole->second;
    block->epoch = epoch_;
  } else {
    ASSIGN_OR_RETURN(block, Carve(bytes, stream));
  }
  block->state = State::kInUse;
  stats_.allocated_bytes += bytes;
  return block->data;
}

absl::Status CachingAllocator::Free(void* data) {
  const std::lock_guard lock(mutex_);
  Block* const block = FindInUse(data);
  if (block == nullptr) return NotInUse(data);
  stats_.allocated_bytes -= block->bytes;
  if (block->other_streams.empty()) {
    KeepWhole(*block);
    return absl::OkStatus();
  }
  // Without its marks it is never known to be idle, and so is not reused.
  block->state = State::kWaiting;
  for (const Stream stream : std::exchange(block->other_streams, {})) {
    ASSIGN_OR_RETURN(block->marks.emplace_back(), mark_(stream));
  }
  waiting_.push_back(block);
  return absl::OkStatus();
}

absl::Status CachingAllocator::RecordStream(void* data, Stream stream) {
  const std::lock_guard lock(mutex_);
  Block* const block = FindInUse(data);
  if (block == nullptr) return NotInUse(data);
  if (stream != block->stream &&
      std::ranges::count(block->other_streams, stream) == 0) {
    block->other_streams.push_back(stream);
  }
  return absl::OkStatus();
}

absl::Status CachingAllocator::Trim() {
  const std::lock_guard lock(mutex_);
  return DeleteIdleSegments();
}

AllocatorStats CachingAllocator::Stats() const {
  const std::lock_guard lock(mutex_);
  return stats_;
}

CachingAllocator::Block* CachingAllocator::FindInUse(void* data) {
  const auto found = blocks_.find(data);
  return found != blocks_.end() && found->second->state == State::kInUse
             ? found->second.get()
             : nullptr;
}

absl::StatusOr<CachingAllocator::Block*> CachingAllocator::Carve(
    uint64_t bytes, Stream stream) {
  MergeIdleBlocks();
  const bool small = IsSmall(bytes);
  Block* block = nullptr;
  if (const auto fit = free_.lower_bound({stream, small, bytes, 0, nullptr});
      fit != free_.end() && std::get<Stream>(*fit) == stream &&
      std::get<bool>(*fit) == small) {
    block = blocks_.at(std::get<char*>(*fit)).get();
    free_.erase(fit);
  } else {
    ASSIGN_OR_RETURN(block, AddSegment(bytes, stream, small));
  }
  if (block->bytes == bytes) return block;
  auto rest = std::make_unique<Block>(Block{.data = block->data + bytes,
                                            .bytes = block->bytes - bytes,
                                            .segment = block->segment,
                                            .stream = stream,
                                            .small = small,
                                            .before = block,
                                            .after = block->after});
  if (rest->after != nullptr) rest->after->before = rest.get();
  block->after = rest.get();
  block->bytes = bytes;
  free_.insert(KeyOf(*rest));
  blocks_[block->after->data] = std::move(rest);
  return block;
}

absl::StatusOr<CachingAllocator::Block*> CachingAllocator::AddSegment(
    uint64_t bytes, Stream stream, bool small) {
  absl::StatusOr<SegmentSource::Extent> segment =
      source_.Create(SegmentSizeFor(bytes));
  if (absl::IsResourceExhausted(segment.status())) {
    RETURN_IF_ERROR(DeleteIdleSegments());
    segment = source_.Create(bytes);
  }
  RETURN_IF_ERROR(segment.status());
  stats_.reserved_bytes += segment->bytes;
  ++stats_.segments;
  std::unique_ptr<Block>& block = blocks_[segment->data];
  block = std::make_unique<Block>(
      Block{segment->data, segment->bytes, segment->id, stream, small});
  return block.get();
}

void CachingAllocator::KeepWhole(Block& block) {
  block.state = State::kWhole;
  Block*& first = block.epoch == epoch_ ? *block.first_whole
                                        : whole_[{block.stream, block.bytes}];
  block.next_whole = std::exchange(first, &block);
}

void CachingAllocator::MergeIdleBlocks() {
  std::erase_if(waiting_, [&](Block* block) {
    std::erase_if(block->marks, [](auto& mark) { return mark->Reached(); });
    if (block->marks.empty()) KeepWhole(*block);
    return block->marks.empty();
  });
  for (const auto& [size, first] : whole_) {
    for (Block* block = first; block != nullptr;) {
      Merge(std::exchange(block, block->next_whole));
    }
  }
  whole_.clear();
  ++epoch_;
}

void CachingAllocator::Merge(Block* block) {
  const auto swallow_next = [&](Block* first) {
    const Block* next = first->after;
    first->bytes += next->bytes;
    first->after = next->after;
    if (first->after != nullptr) first->after->before = first;
    blocks_.erase(static_cast<void*>(next->data));
  };
  const auto take_if_free = [&](const Block* neighbour) {
    return neighbour != nullptr && neighbour->state == State::kFree &&
           free_.erase(KeyOf(*neighbour)) == 1;
  };
  if (take_if_free(block->after)) swallow_next(block);
  if (take_if_free(block->before)) {
    block = block->before;
    swallow_next(block);
  }
  block->state = State::kFree;
  free_.insert(KeyOf(*block));
}

absl::Status CachingAllocator::DeleteIdleSegments() {
  for (Block* block : waiting_) {
    for (const std::unique_ptr<StreamMark>& mark : block->marks) mark->Await();
  }
  MergeIdleBlocks();
  for (auto next = free_.begin(); next != free_.end();) {
    void* data = std::get<char*>(*next);
    const Block& block = *blocks_.at(data);
    if (block.before != nullptr || block.after != nullptr) {
      ++next;
      continue;
    }
    const uint64_t segment = block.segment;
    stats_.reserved_bytes -= block.bytes;
    --stats_.segments;
    next = free_.erase(next);
    blocks_.erase(data);
    RETURN_IF_ERROR(source_.Delete(segment));
  }
  return absl::OkStatus();
}

}  // namespace gpumemd
