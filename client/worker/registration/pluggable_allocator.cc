#include "client/worker/registration/pluggable_allocator.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
#include <random>
#include <stdexcept>
#include <utility>

#include "absl/strings/str_format.h"
#include "client/memory/fork_guard.h"
#include "gpumemd/client.h"
#include "platform/errors.h"
#include "platform/status_macros.h"
#include "platform/text.h"

namespace gpumemd {
namespace {

constexpr size_t kSlots = 128;

std::atomic<bool> stopped = false;

}  // namespace

struct PluggableAllocator::Slots {
  template <size_t kSlot>
  static constexpr Hooks HooksOf() {
    return {[](size_t bytes, int device, Stream stream) {
              return At(kSlot).Allocate(bytes, device, stream);
            },
            [](void* block, size_t bytes, int device, Stream) {
              At(kSlot).Free(block, bytes, device);
            },
            [](void* block, Stream stream) {
              At(kSlot).RecordStream(block, stream);
            },
            [] { At(kSlot).EmptyCache(); }};
  }

  template <size_t... kSlot>
  static constexpr std::array<Hooks, kSlots> AllHooks(
      std::index_sequence<kSlot...> /*slots*/) {
    return {HooksOf<kSlot>()...};
  }
};

PluggableAllocator& PluggableAllocator::At(size_t slot) {
  static auto* const slots = new std::array<PluggableAllocator, kSlots>;
  return (*slots)[slot];
}

absl::StatusOr<PluggableAllocator*> PluggableAllocator::Claim(Options options) {
  // In turn, so that a slot rests for long between owners.
  static std::atomic<size_t> next = 0;
  for (size_t tries = 0; tries < kSlots; ++tries) {
    PluggableAllocator& slot = At(next++ % kSlots);
    const std::lock_guard lock(slot.mutex_);
    if (slot.state_ != State::kFree) continue;
    slot.state_ = State::kClaimed;
    slot.options_ = options;
    slot.counters_ = {};
    slot.sleep_check_ = nullptr;
    return &slot;
  }
  return absl::ResourceExhaustedError(absl::StrFormat(
      "this process has reached its limit of %d allocators and MemPools; drop "
      "some with their tensors, and call torch.cuda.empty_cache()",
      kSlots));
}

void PluggableAllocator::StopFreeing() { stopped = true; }

void PluggableAllocator::Release() {
  std::unique_lock lock(mutex_);
  state_ = State::kReleased;
  VacateIfDone(std::move(lock));
}

PluggableAllocator::Hooks PluggableAllocator::hooks() const {
  static constexpr std::array<Hooks, kSlots> kHooks =
      Slots::AllHooks(std::make_index_sequence<kSlots>());
  return kHooks.at(this - &At(0));
}

PluggableAllocator::Counters PluggableAllocator::counters() {
  uint64_t cached = 0;
  for (const Pool& pool : Pools()) cached += pool.Stats().reserved_bytes;
  const std::lock_guard lock(mutex_);
  Counters now = counters_;
  now.reserved_bytes += cached;
  return now;
}

absl::StatusOr<Pool> PluggableAllocator::PoolOn(int device) {
  const std::lock_guard lock(mutex_);
  if (const auto open = pools_.find(device); open != pools_.end()) {
    return open->second;
  }
  if (state_ == State::kFree) {
    return absl::FailedPreconditionError(
        "its MemPool has been dropped; keep it for as long as it is used");
  }
  ASSIGN_OR_RETURN(Client client, Client::Connect());
  // A tenant's containers may have the same process ids.
  const std::string name =
      absl::StrFormat("torch-%d-%08x", getpid(), std::random_device()());
  ASSIGN_OR_RETURN(
      Pool pool,
      client.OpenPool(name, device < 0 ? Device::Host() : Device::Gpu(device),
                      {.adopt = true}));
  observations_.push_back(pool.Observe({.may_consent = sleep_check_}));
  return pools_.emplace(device, std::move(pool)).first->second;
}

void PluggableAllocator::Keep(Registration registration) {
  const std::lock_guard lock(mutex_);
  kept_.push_back(std::move(registration));
}

void PluggableAllocator::SetSleepCheck(std::function<absl::Status()> check) {
  const std::lock_guard lock(mutex_);
  sleep_check_ = std::move(check);
}

void* PluggableAllocator::Allocate(size_t bytes, int device, Stream stream) {
  if (bytes == 0) return nullptr;
  const absl::StatusOr<void*> block = TryAllocate(bytes, device, stream);
  const std::lock_guard lock(mutex_);
  if (block.ok()) {
    ++counters_.allocations;
    counters_.allocated_bytes += bytes;
    counters_.peak_allocated_bytes =
        std::max(counters_.peak_allocated_bytes, counters_.allocated_bytes);
    return *block;
  }
  ++counters_.failures;
  const bool full = absl::IsResourceExhausted(block.status());
  // Programs look for these words in PyTorch's errors.
  counters_.last_failure = absl::StrFormat(
      "%sgpumemd cannot allocate %s: %s", full ? "CUDA out of memory. " : "",
      FormatBytes(bytes), block.status().message());
  if (full && !options_.caching) return nullptr;
  throw std::runtime_error(counters_.last_failure);
}

absl::StatusOr<void*> PluggableAllocator::TryAllocate(size_t bytes, int device,
                                                      Stream stream) {
  ASSIGN_OR_RETURN(Pool pool, PoolOn(device));
  if (options_.caching) return pool.Allocate(bytes, stream);
  ASSIGN_OR_RETURN(const SegmentView segment,
                   pool.AllocateSegment(bytes, options_.ordered));
  const std::lock_guard lock(mutex_);
  segment_bytes_[segment.data] = segment.bytes;
  counters_.reserved_bytes += segment.bytes;
  return segment.data;
}

void PluggableAllocator::Free(void* block, size_t bytes, int device) {
  if (block == nullptr || stopped || IsExiting()) return;
  absl::StatusOr<Pool> pool = PoolOn(device);
  if (!pool.ok()) return Complain(pool.status());
  std::unique_lock lock(mutex_);
  // First, as another thread may get the address at once.
  if (const auto segment = segment_bytes_.extract(block)) {
    counters_.reserved_bytes -= segment.mapped();
  }
  lock.unlock();
  Complain(options_.caching ? pool->Free(block) : pool->FreeSegment(block));
  lock.lock();
  ++counters_.frees;
  counters_.allocated_bytes -= bytes;
  VacateIfDone(std::move(lock));
}

void PluggableAllocator::RecordStream(void* block, Stream stream) {
  // PyTorch passes any tensor's, whoever allocated it.
  for (Pool& pool : Pools()) pool.RecordStream(block, stream).IgnoreError();
}

void PluggableAllocator::EmptyCache() {
  for (Pool& pool : Pools()) {
    if (!pool.asleep()) Complain(pool.Trim());
  }
}

std::vector<Pool> PluggableAllocator::Pools() {
  std::vector<Pool> pools;
  const std::lock_guard lock(mutex_);
  pools.reserve(pools_.size());
  for (const auto& [device, pool] : pools_) pools.push_back(pool);
  return pools;
}

void PluggableAllocator::Complain(const absl::Status& status) {
  if (status.ok()) return;
  const std::lock_guard lock(mutex_);
  ++counters_.failures;
  counters_.last_failure = "gpumemd cannot free memory: " + MessageOf(status);
  std::fprintf(stderr, "%s\n", counters_.last_failure.c_str());
}

void PluggableAllocator::VacateIfDone(std::unique_lock<std::mutex> lock) {
  if (state_ != State::kReleased || counters_.frees != counters_.allocations) {
    return;
  }
  // They end after the lock, and the registrations first.
  const auto pools = std::exchange(pools_, {});
  const auto observations = std::exchange(observations_, {});
  const auto kept = std::exchange(kept_, {});
  state_ = State::kFree;
  lock.unlock();
}

}  // namespace gpumemd
