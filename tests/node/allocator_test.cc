#include <map>
#include <random>

#include "client/memory/caching_allocator.h"
#include "tests/support/checks.h"

namespace gpumemd {
namespace {

constexpr uint64_t kMiB = uint64_t{1} << 20;

Stream StreamNumber(uintptr_t number) {
  return reinterpret_cast<Stream>(number);
}

// Hands out addresses that touch, and that nobody may read.
class Addresses final : public SegmentSource {
 public:
  absl::StatusOr<Extent> Create(uint64_t bytes) override {
    bytes = RoundUp(bytes, 2 * kMiB);
    if (used + bytes > limit) return absl::ResourceExhaustedError("full");
    used += bytes;
    ++created;
    live[next_] = bytes;
    next_ += bytes;
    return Extent{next_ - bytes, reinterpret_cast<char*>(next_ - bytes), bytes};
  }
  absl::Status Delete(uint64_t id) override {
    used -= live.extract(id).mapped();
    return absl::OkStatus();
  }

  uint64_t limit = 256 * kMiB;
  uint64_t used = 0;
  int created = 0;
  std::map<uint64_t, uint64_t> live;

 private:
  uint64_t next_ = kMiB << 10;
};

class BusyMark final : public StreamMark {
 public:
  explicit BusyMark(bool& busy) : busy_(busy) {}
  bool Reached() override { return !busy_; }
  void Await() override { busy_ = false; }

 private:
  bool& busy_;
};

class AllocatorTest : public testing::Test {
 public:
  Addresses source;
  bool busy = true;
  CachingAllocator allocator{
      source, [this](Stream) { return std::make_unique<BusyMark>(busy); }};
};

TEST_F(AllocatorTest, FreedBlockIsReusedAtOnceOnItsOwnStreamOnly) {
  ASSERT_OK_AND_ASSIGN(void* first, allocator.Allocate(400, StreamNumber(1)));
  ASSERT_OK(allocator.Free(first));
  EXPECT_NE(allocator.Allocate(400, StreamNumber(2)).value(), first);
  EXPECT_EQ(allocator.Allocate(400, StreamNumber(1)).value(), first);
  EXPECT_EQ(source.created, 2);
}

TEST_F(AllocatorTest, BlockThatAnotherStreamUsesWaitsForIt) {
  ASSERT_OK_AND_ASSIGN(void* block, allocator.Allocate(16 * kMiB, nullptr));
  ASSERT_OK(allocator.RecordStream(block, StreamNumber(1)));
  ASSERT_OK(allocator.Free(block));
  EXPECT_NE(allocator.Allocate(16 * kMiB, nullptr).value(), block);
  busy = false;
  EXPECT_EQ(allocator.Allocate(16 * kMiB, nullptr).value(), block);
}

TEST_F(AllocatorTest, NeighboursMergeForALargerRequest) {
  ASSERT_OK_AND_ASSIGN(void* a, allocator.Allocate(8 * kMiB, nullptr));
  ASSERT_OK_AND_ASSIGN(void* b, allocator.Allocate(8 * kMiB, nullptr));
  ASSERT_OK(allocator.Free(b));
  ASSERT_OK(allocator.Free(a));
  EXPECT_EQ(allocator.Allocate(20 * kMiB, nullptr).value(), a);
  EXPECT_EQ(source.created, 1);
}

TEST_F(AllocatorTest, CacheYieldsWhenTheQuotaIsFull) {
  ASSERT_OK_AND_ASSIGN(void* block, allocator.Allocate(200 * kMiB, nullptr));
  EXPECT_TRUE(Fails(allocator.Allocate(100 * kMiB, nullptr),
                    absl::StatusCode::kResourceExhausted, "full"));
  ASSERT_OK(allocator.RecordStream(block, StreamNumber(1)));
  ASSERT_OK(allocator.Free(block));
  ASSERT_OK(allocator.Allocate(252 * kMiB, StreamNumber(2)));
  EXPECT_FALSE(busy);
  // There is no room for the usual 20 MiB segment, but there is for the block.
  EXPECT_OK(allocator.Allocate(3 * kMiB, nullptr));
}

TEST_F(AllocatorTest, BadSizesAndPointersAreRefused) {
  constexpr auto kInvalid = absl::StatusCode::kInvalidArgument;
  EXPECT_TRUE(Fails(allocator.Allocate(0, nullptr), kInvalid, "between 1 and"));
  EXPECT_TRUE(
      Fails(allocator.Allocate(UINT64_MAX, nullptr), kInvalid, "64 TiB"));
  ASSERT_OK_AND_ASSIGN(void* block, allocator.Allocate(1024, nullptr));
  EXPECT_TRUE(Fails(allocator.Free(static_cast<char*>(block) + 512), kInvalid,
                    "not a block"));
  ASSERT_OK(allocator.Free(block));
  EXPECT_TRUE(Fails(allocator.Free(block), kInvalid, "free it once"));
}

TEST_F(AllocatorTest, RandomBlocksNeverOverlapAndAllMemoryReturns) {
  std::mt19937_64 random(7);
  std::map<uint64_t, uint64_t> held;
  uint64_t held_bytes = 0;
  for (int step = 0; step < 100'000; ++step) {
    busy = random() % 4 != 0;
    if (held.size() > random() % 64) {
      const auto victim = std::next(
          held.begin(), static_cast<ptrdiff_t>(random() % held.size()));
      void* block = reinterpret_cast<void*>(victim->first);
      if (random() % 4 == 0) {
        ASSERT_OK(allocator.RecordStream(block, StreamNumber(2)));
      }
      ASSERT_OK(allocator.Free(block));
      held_bytes -= held.extract(victim).mapped();
      continue;
    }
    const uint64_t bytes =
        RoundUp(1 + random() % (uint64_t{512} << random() % 17), 512);
    const absl::StatusOr<void*> block =
        allocator.Allocate(bytes, StreamNumber(random() % 2));
    if (absl::IsResourceExhausted(block.status())) continue;
    const auto start = reinterpret_cast<uint64_t>(block.value());
    ASSERT_EQ(start % 512, 0);
    const auto segment = std::prev(source.live.upper_bound(start));
    ASSERT_LE(start + bytes, segment->first + segment->second);
    const auto next = held.lower_bound(start);
    ASSERT_TRUE(next == held.end() || start + bytes <= next->first);
    ASSERT_TRUE(next == held.begin() ||
                std::prev(next)->first + std::prev(next)->second <= start);
    held_bytes += held[start] = bytes;
    ASSERT_EQ(allocator.Stats().allocated_bytes, held_bytes);
    ASSERT_EQ(allocator.Stats().reserved_bytes, source.used);
  }
  for (const auto& [start, bytes] : held) {
    ASSERT_OK(allocator.Free(reinterpret_cast<void*>(start)));
  }
  ASSERT_OK(allocator.Trim());
  EXPECT_EQ(source.used, 0);
  EXPECT_EQ(allocator.Stats().segments, 0);
}

}  // namespace
}  // namespace gpumemd
