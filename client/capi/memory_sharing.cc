// What a pool's holders do together: publishing, and sleep.
#include "client/capi/boundary.h"

using gpumemd::capi::Guard;
using gpumemd::capi::ToDuration;

namespace {

absl::Status Report(const absl::StatusOr<gpumemd::TransferStats>& moved,
                    gpumemd_transfer_stats* stats) {
  if (moved.ok() && stats != nullptr) {
    *stats = {moved->bytes, absl::ToDoubleSeconds(moved->copy_time),
              absl::ToDoubleSeconds(moved->total_time)};
  }
  return moved.status();
}

}  // namespace

int gpumemd_pool_read_only(gpumemd_pool* pool, int32_t* read_only) {
  return Guard([&] {
    REQUIRE(pool);
    REQUIRE(read_only);
    *read_only = pool->pool.read_only() ? 1 : 0;
    return absl::OkStatus();
  });
}

int gpumemd_pool_label(gpumemd_pool* pool, const char* key,
                       const char** value) {
  return Guard([&] {
    REQUIRE(pool);
    REQUIRE(key);
    REQUIRE(value);
    const auto& labels = pool->pool.labels();
    const auto found = labels.find(key);
    *value = found != labels.end() ? found->second.c_str() : nullptr;
    return absl::OkStatus();
  });
}

int gpumemd_pool_publish(gpumemd_pool* pool) {
  return Guard([&] {
    REQUIRE(pool);
    return pool->pool.Publish();
  });
}

int gpumemd_pool_finish_loading(gpumemd_pool* pool) {
  return Guard([&] {
    REQUIRE(pool);
    return pool->pool.FinishLoading();
  });
}

int gpumemd_pool_wait_for_version(gpumemd_pool* pool, uint64_t version,
                                  double timeout_seconds, uint64_t* reached) {
  return Guard([&]() -> absl::Status {
    REQUIRE(pool);
    REQUIRE(reached);
    ASSIGN_OR_RETURN(const absl::Duration timeout,
                     ToDuration("the timeout", timeout_seconds));
    ASSIGN_OR_RETURN(*reached, pool->pool.WaitForVersion(version, timeout));
    return absl::OkStatus();
  });
}

int gpumemd_pool_sleep(gpumemd_pool* pool, int32_t discard,
                       double timeout_seconds, gpumemd_transfer_stats* stats) {
  return Guard([&]() -> absl::Status {
    REQUIRE(pool);
    ASSIGN_OR_RETURN(const absl::Duration timeout,
                     ToDuration("the timeout", timeout_seconds));
    return Report(pool->pool.Sleep({discard != 0, timeout}), stats);
  });
}

int gpumemd_pool_wake(gpumemd_pool* pool, gpumemd_transfer_stats* stats) {
  return Guard([&] {
    REQUIRE(pool);
    return Report(pool->pool.Wake(), stats);
  });
}

int gpumemd_pool_asleep(gpumemd_pool* pool, int32_t* asleep) {
  return Guard([&] {
    REQUIRE(pool);
    REQUIRE(asleep);
    *asleep = pool->pool.asleep() ? 1 : 0;
    return absl::OkStatus();
  });
}

int gpumemd_pool_safe_point(gpumemd_pool* pool, double timeout_seconds) {
  return Guard([&]() -> absl::Status {
    REQUIRE(pool);
    ASSIGN_OR_RETURN(const absl::Duration timeout,
                     ToDuration("the timeout", timeout_seconds));
    return pool->pool.SafePoint(timeout);
  });
}

int gpumemd_client_safe_point(gpumemd_client* client, double timeout_seconds) {
  return Guard([&]() -> absl::Status {
    REQUIRE(client);
    ASSIGN_OR_RETURN(const absl::Duration timeout,
                     ToDuration("the timeout", timeout_seconds));
    return client->client.SafePoint(timeout);
  });
}
