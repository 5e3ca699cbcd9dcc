#include <array>
#include <utility>

#include "client/capi/boundary.h"
#include "client/capi/registration.h"
#include "client/worker/registration/pluggable_allocator.h"
#include "proto/limits.h"

using gpumemd::PluggableAllocator;
using gpumemd::capi::Guard;

struct gpumemd_allocator {
  PluggableAllocator* slot = nullptr;
};

int gpumemd_allocator_create(uint32_t flags, gpumemd_allocator** allocator) {
  return Guard([&]() -> absl::Status {
    REQUIRE(allocator);
    if (flags > GPUMEMD_ALLOCATOR_ORDERED) {
      return absl::InvalidArgumentError(
          "an allocator takes at most one of the flags CACHING and ORDERED");
    }
    ASSIGN_OR_RETURN(PluggableAllocator* const slot,
                     PluggableAllocator::Claim(
                         {.caching = flags == GPUMEMD_ALLOCATOR_CACHING,
                          .ordered = flags == GPUMEMD_ALLOCATOR_ORDERED}));
    *allocator = new gpumemd_allocator{slot};
    return absl::OkStatus();
  });
}

void gpumemd_allocator_release(gpumemd_allocator* allocator) {
  if (allocator != nullptr) allocator->slot->Release();
  delete allocator;
}

int gpumemd_allocator_get_hooks(gpumemd_allocator* allocator,
                                gpumemd_allocator_hooks* hooks) {
  return Guard([&] {
    REQUIRE(allocator);
    REQUIRE(hooks);
    const PluggableAllocator::Hooks own = allocator->slot->hooks();
    *hooks = {reinterpret_cast<void*>(own.allocate),
              reinterpret_cast<void*>(own.free),
              reinterpret_cast<void*>(own.record_stream),
              reinterpret_cast<void*>(own.empty_cache)};
    return absl::OkStatus();
  });
}

int gpumemd_allocator_get_counters(gpumemd_allocator* allocator,
                                   gpumemd_allocator_counters* counters) {
  return Guard([&] {
    REQUIRE(allocator);
    REQUIRE(counters);
    const PluggableAllocator::Counters now = allocator->slot->counters();
    *counters = {now.allocations,     now.frees,
                 now.allocated_bytes, now.peak_allocated_bytes,
                 now.reserved_bytes,  now.failures};
    now.last_failure.copy(counters->last_failure,
                          sizeof(counters->last_failure) - 1);
    return absl::OkStatus();
  });
}

int gpumemd_allocator_pool(gpumemd_allocator* allocator, int32_t device,
                           char* name, gpumemd_pool** pool) {
  return Guard([&]() -> absl::Status {
    REQUIRE(allocator);
    REQUIRE(name);
    REQUIRE(pool);
    ASSIGN_OR_RETURN(gpumemd::Pool open, allocator->slot->PoolOn(device));
    name[open.name().copy(name, gpumemd::kMaxPoolNameBytes)] = '\0';
    *pool = new gpumemd_pool{std::move(open)};
    return absl::OkStatus();
  });
}

int gpumemd_allocator_keep(gpumemd_allocator* allocator,
                           gpumemd_registration* registration) {
  return Guard([&] {
    REQUIRE(allocator);
    REQUIRE(registration);
    allocator->slot->Keep(registration->registration);
    return absl::OkStatus();
  });
}

int gpumemd_allocator_set_sleep_check(gpumemd_allocator* allocator,
                                      int (*check)(char* error)) {
  return Guard([&] {
    REQUIRE(allocator);
    REQUIRE(check);
    allocator->slot->SetSleepCheck([check] {
      std::array<char, 1024> error = {};
      if (check(error.data()) == 0) return absl::OkStatus();
      error.back() = '\0';
      return absl::FailedPreconditionError(error.data());
    });
    return absl::OkStatus();
  });
}

void gpumemd_allocators_stop() { PluggableAllocator::StopFreeing(); }
