#include <algorithm>
#include <utility>
#include <vector>

#include "client/capi/boundary.h"
#include "gpumemd/gradient_averager.h"

using gpumemd::GradientAverager;
using gpumemd::capi::AsStream;
using gpumemd::capi::Guard;

struct gpumemd_averager {
  GradientAverager averager;
};

namespace {

struct Request {
  std::vector<gpumemd::GradientSpec> specs;
  gpumemd::AveragerOptions options;
};

absl::StatusOr<Request> ToRequest(const gpumemd_gradient_spec* specs,
                                  uint64_t count,
                                  const gpumemd_averager_options* options) {
  REQUIRE_ARRAY(specs, count);
  REQUIRE(options);
  Request request = {.options = {
                         .batched_copy = options->unbatched_copy == 0,
                         .keep_in_buckets = options->keep_in_buckets != 0,
                         .symmetric = options->symmetric != 0,
                         .memory = options->memory,
                     }};
  if (options->wire != 0) {
    request.options.wire = static_cast<gpumemd::DType>(options->wire);
  }
  if (options->bucket_bytes != 0) {
    request.options.bucket_bytes = options->bucket_bytes;
  }
  if (options->pool != nullptr) request.options.pool = options->pool->pool;
  for (const gpumemd_gradient_spec& spec : std::span(specs, count)) {
    REQUIRE(spec.name);
    request.specs.push_back(
        {spec.name, static_cast<gpumemd::DType>(spec.dtype), spec.count});
  }
  return request;
}

}  // namespace

int gpumemd_averager_bytes_needed(int32_t ranks,
                                  const gpumemd_gradient_spec* specs,
                                  uint64_t count,
                                  const gpumemd_averager_options* options,
                                  uint64_t* bytes) {
  return Guard([&]() -> absl::Status {
    REQUIRE(bytes);
    ASSIGN_OR_RETURN(const Request request, ToRequest(specs, count, options));
    ASSIGN_OR_RETURN(*bytes, GradientAverager::BytesNeeded(ranks, request.specs,
                                                           request.options));
    return absl::OkStatus();
  });
}

int gpumemd_averager_create(gpumemd_communicator* communicator,
                            const gpumemd_gradient_spec* specs, uint64_t count,
                            const gpumemd_averager_options* options,
                            void* stream, gpumemd_averager** averager) {
  return Guard([&]() -> absl::Status {
    REQUIRE(communicator);
    REQUIRE(averager);
    ASSIGN_OR_RETURN(const Request request, ToRequest(specs, count, options));
    ASSIGN_OR_RETURN(
        auto created,
        GradientAverager::Create(communicator->communicator, request.specs,
                                 request.options, AsStream(stream)));
    *averager = new gpumemd_averager{std::move(created)};
    return absl::OkStatus();
  });
}

void gpumemd_averager_release(gpumemd_averager* averager) { delete averager; }

int gpumemd_averager_home(gpumemd_averager* averager, uint64_t index,
                          void** home) {
  return Guard([&] {
    REQUIRE(averager);
    REQUIRE(home);
    *home = averager->averager.Home(index);
    return absl::OkStatus();
  });
}

int gpumemd_averager_progress(gpumemd_averager* averager,
                              uint64_t* started_buckets, uint64_t* buckets) {
  return Guard([&] {
    REQUIRE(averager);
    REQUIRE(started_buckets);
    REQUIRE(buckets);
    *started_buckets = averager->averager.started_buckets();
    *buckets = averager->averager.buckets();
    return absl::OkStatus();
  });
}

int gpumemd_averager_ready(gpumemd_averager* averager, uint64_t index,
                           void* gradient, void* stream) {
  return Guard([&] {
    REQUIRE(averager);
    return averager->averager.Ready(index, gradient, AsStream(stream));
  });
}

int gpumemd_averager_finish(gpumemd_averager* averager, void* const* gradients,
                            uint64_t count, void* stream, uint64_t* wanted,
                            uint64_t* wanted_count) {
  return Guard([&]() -> absl::Status {
    REQUIRE(averager);
    REQUIRE_ARRAY(gradients, count);
    REQUIRE_ARRAY(wanted, count);
    REQUIRE(wanted_count);
    ASSIGN_OR_RETURN(
        const auto indices,
        averager->averager.Finish({gradients, count}, AsStream(stream)));
    std::ranges::copy(indices, wanted);
    *wanted_count = indices.size();
    return absl::OkStatus();
  });
}

int gpumemd_averager_fetch(gpumemd_averager* averager, void* const* gradients,
                           uint64_t count, void* stream) {
  return Guard([&] {
    REQUIRE(averager);
    REQUIRE_ARRAY(gradients, count);
    return averager->averager.Fetch({gradients, count}, AsStream(stream));
  });
}

int gpumemd_averager_cancel(gpumemd_averager* averager, void* stream) {
  return Guard([&] {
    REQUIRE(averager);
    return averager->averager.Cancel(AsStream(stream));
  });
}
