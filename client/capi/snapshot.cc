#include "gpumemd/snapshot.h"

#include <utility>

#include "absl/time/clock.h"
#include "client/capi/boundary.h"
#include "client/capi/run.h"
#include "gpumemd/load.h"

namespace snapshot = gpumemd::snapshot;

struct gpumemd_snapshot_writer {
  snapshot::Writer writer;
};

using gpumemd::capi::AsStream;
using gpumemd::capi::Guard;
using gpumemd::capi::ToDuration;

int gpumemd_snapshot_writer_create(gpumemd_snapshot_writer** writer) {
  return Guard([&] {
    REQUIRE(writer);
    *writer = new gpumemd_snapshot_writer;
    return absl::OkStatus();
  });
}

void gpumemd_snapshot_writer_release(gpumemd_snapshot_writer* writer) {
  delete writer;
}

int gpumemd_snapshot_writer_start(gpumemd_snapshot_writer* writer,
                                  gpumemd_run* run, const char* path,
                                  int32_t stage_on_host, void* stream) {
  return Guard([&] {
    REQUIRE(writer);
    REQUIRE(run);
    REQUIRE(path);
    return writer->writer.Start(run->run, path,
                                stage_on_host != 0 ? snapshot::Staging::kHost
                                                   : snapshot::Staging::kAuto,
                                AsStream(stream));
  });
}

int gpumemd_snapshot_writer_wait(gpumemd_snapshot_writer* writer,
                                 double timeout_seconds,
                                 gpumemd_snapshot_info* info) {
  return Guard([&]() -> absl::Status {
    REQUIRE(writer);
    REQUIRE(info);
    ASSIGN_OR_RETURN(const auto timeout,
                     ToDuration("the timeout", timeout_seconds));
    ASSIGN_OR_RETURN(const snapshot::Info found, writer->writer.Wait(timeout));
    *info = {.written_bytes = found.written_bytes,
             .total_bytes = found.total_bytes,
             .step = found.step.value_or(0),
             .done = found.done ? 1 : 0};
    return absl::OkStatus();
  });
}

int gpumemd_copy_weights(gpumemd_client* client, const char* job,
                         const gpumemd_tensor_spec* specs, void* const* data,
                         uint64_t count, const char* device,
                         const gpumemd_copy_options* options, uint64_t* step) {
  return Guard([&]() -> absl::Status {
    REQUIRE(client);
    REQUIRE(job);
    REQUIRE_ARRAY(data, count);
    REQUIRE(device);
    REQUIRE(options);
    REQUIRE(step);
    ASSIGN_OR_RETURN(const auto place, gpumemd::Device::Parse(device));
    ASSIGN_OR_RETURN(auto converted, gpumemd::capi::ToSpecs(specs, count));
    std::vector<snapshot::Destination> destinations;
    destinations.reserve(count);
    for (uint64_t i = 0; i < count; ++i) {
      destinations.push_back({std::move(converted[i]), data[i]});
    }
    snapshot::ReadOptions reading;
    if (options->owner != nullptr) reading.owner = options->owner;
    ASSIGN_OR_RETURN(reading.timeout,
                     ToDuration("the timeout", options->timeout_seconds));
    const absl::Time start = absl::Now();
    const auto on_wait = gpumemd::capi::ToWaitCallback(
        options->on_wait, options->on_wait_context);
    reading.progress = [&](uint64_t, uint64_t) {
      return !on_wait || absl::Now() - start < absl::Seconds(1) ||
             on_wait("the job has yet to make a host copy");
    };
    ASSIGN_OR_RETURN(
        *step, snapshot::CopyWeights(client->client, job, destinations, place,
                                     reading, AsStream(options->stream)));
    return absl::OkStatus();
  });
}

int gpumemd_pool_load(gpumemd_client* client, const char* name,
                      const char* path, const char* device,
                      gpumemd_load_callback progress, void* context,
                      gpumemd_pool** pool) {
  return Guard([&]() -> absl::Status {
    REQUIRE(client);
    REQUIRE(name);
    REQUIRE(path);
    REQUIRE(pool);
    std::optional<gpumemd::Device> place;
    if (device != nullptr) {
      ASSIGN_OR_RETURN(place, gpumemd::Device::Parse(device));
    }
    const auto report = [&](uint64_t done, uint64_t total) {
      return progress == nullptr || progress(done, total, context) != 0;
    };
    ASSIGN_OR_RETURN(auto loaded, gpumemd::LoadPool(client->client, name, path,
                                                    place, report));
    *pool = new gpumemd_pool{std::move(loaded)};
    return absl::OkStatus();
  });
}
