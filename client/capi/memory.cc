#include <algorithm>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "client/capi/boundary.h"

using gpumemd::Device;
using gpumemd::Tensor;
using gpumemd::capi::AsStream;
using gpumemd::capi::Guard;
using gpumemd::capi::ToDuration;

namespace {

// All the handles or, if memory runs out, none.
absl::Status HandOut(std::span<const Tensor> found, gpumemd_tensor** tensors) {
  if (!found.empty()) REQUIRE(tensors);
  std::vector<std::unique_ptr<gpumemd_tensor>> handles;
  handles.reserve(found.size());
  for (const Tensor& tensor : found) {
    handles.push_back(std::make_unique<gpumemd_tensor>(gpumemd_tensor{tensor}));
  }
  for (auto& handle : handles) *tensors++ = handle.release();
  return absl::OkStatus();
}

absl::StatusOr<gpumemd::PoolOptions> ToOptions(
    const gpumemd_pool_options& options) {
  constexpr uint32_t kKnown = GPUMEMD_POOL_DURABLE | GPUMEMD_POOL_READ_ONLY |
                              GPUMEMD_POOL_ADOPT | GPUMEMD_POOL_STAGED |
                              GPUMEMD_POOL_SHARED;
  if ((options.flags & ~kKnown) != 0) {
    return absl::InvalidArgumentError(
        "this library does not know one of the pool's flags; upgrade it");
  }
  ASSIGN_OR_RETURN(const absl::Duration wait,
                   ToDuration("the wait", options.wait_seconds));
  ASSIGN_OR_RETURN(const absl::Duration ttl,
                   ToDuration("the time-to-live", options.ttl_seconds));
  gpumemd::PoolOptions converted{
      .durable = (options.flags & GPUMEMD_POOL_DURABLE) != 0,
      .read_only = (options.flags & GPUMEMD_POOL_READ_ONLY) != 0,
      .adopt = (options.flags & GPUMEMD_POOL_ADOPT) != 0,
      .wait = wait,
      .on_wait = gpumemd::capi::ToWaitCallback(options.on_wait,
                                               options.on_wait_context),
      .ttl = ttl == absl::ZeroDuration() ? absl::InfiniteDuration() : ttl,
      .staged = (options.flags & GPUMEMD_POOL_STAGED) != 0,
      .owner = options.owner != nullptr ? options.owner : "",
  };
  REQUIRE_ARRAY(options.shared_with, options.shared_with_count);
  for (const char* tenant :
       std::span(options.shared_with, options.shared_with_count)) {
    REQUIRE(tenant);
    converted.shared_with.emplace_back(tenant);
  }
  REQUIRE_ARRAY(options.labels, options.label_count);
  for (uint64_t i = 0; i < 2 * options.label_count; i += 2) {
    REQUIRE(options.labels[i]);
    REQUIRE(options.labels[i + 1]);
    converted.labels[options.labels[i]] = options.labels[i + 1];
  }
  return converted;
}

}  // namespace

int32_t gpumemd_gpu_count() {
  int32_t count = 0;
  Guard([&] {
    count = Device::GpuCount();
    return absl::OkStatus();
  });
  return count;
}

int gpumemd_dtype_parse(const char* name, int32_t* dtype) {
  return Guard([&]() -> absl::Status {
    REQUIRE(name);
    REQUIRE(dtype);
    ASSIGN_OR_RETURN(const gpumemd::DType parsed, gpumemd::ParseDType(name));
    *dtype = static_cast<int32_t>(parsed);
    return absl::OkStatus();
  });
}

const char* gpumemd_dtype_name(int32_t dtype) {
  const auto known = static_cast<gpumemd::DType>(dtype);
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): it is a literal.
  return gpumemd::DTypeSize(known) != 0 ? gpumemd::DTypeName(known).data() : "";
}

int gpumemd_connect(const char* directory, gpumemd_client** client) {
  return Guard([&]() -> absl::Status {
    REQUIRE(client);
    ASSIGN_OR_RETURN(
        auto connected,
        gpumemd::Client::Connect({directory != nullptr ? directory : ""}));
    *client = new gpumemd_client{std::move(connected)};
    return absl::OkStatus();
  });
}

void gpumemd_client_release(gpumemd_client* client) { delete client; }

int gpumemd_pool_open(gpumemd_client* client, const char* name,
                      const char* device, const gpumemd_pool_options* options,
                      gpumemd_pool** pool) {
  return Guard([&]() -> absl::Status {
    REQUIRE(client);
    REQUIRE(name);
    REQUIRE(device);
    REQUIRE(pool);
    ASSIGN_OR_RETURN(const Device parsed, Device::Parse(device));
    ASSIGN_OR_RETURN(
        const auto converted,
        ToOptions(options != nullptr ? *options : gpumemd_pool_options{}));
    const bool shared =
        options != nullptr && (options->flags & GPUMEMD_POOL_SHARED) != 0;
    ASSIGN_OR_RETURN(auto opened,
                     shared ? client->client.OpenShared(name, parsed, converted)
                            : client->client.OpenPool(name, parsed, converted));
    *pool = new gpumemd_pool{std::move(opened)};
    return absl::OkStatus();
  });
}

void gpumemd_pool_release(gpumemd_pool* pool) { delete pool; }

int gpumemd_pool_delete(gpumemd_pool* pool) {
  return Guard([&] {
    REQUIRE(pool);
    return pool->pool.Delete();
  });
}

int gpumemd_pool_gpu(gpumemd_pool* pool, int32_t* gpu) {
  return Guard([&] {
    REQUIRE(pool);
    REQUIRE(gpu);
    *gpu = pool->pool.device().ordinal();
    return absl::OkStatus();
  });
}

int gpumemd_pool_get_or_create_tensors(gpumemd_pool* pool,
                                       const gpumemd_tensor_spec* specs,
                                       uint64_t count,
                                       gpumemd_tensor** tensors) {
  return Guard([&]() -> absl::Status {
    REQUIRE(pool);
    REQUIRE_ARRAY(tensors, count);
    ASSIGN_OR_RETURN(const auto wanted, gpumemd::capi::ToSpecs(specs, count));
    ASSIGN_OR_RETURN(const auto found, pool->pool.GetOrCreateTensors(wanted));
    return HandOut(found, tensors);
  });
}

int gpumemd_pool_find_tensors(gpumemd_pool* pool, const char* const* names,
                              uint64_t count, gpumemd_tensor** tensors) {
  return Guard([&]() -> absl::Status {
    REQUIRE(pool);
    REQUIRE_ARRAY(names, count);
    std::vector<Tensor> found;
    for (const char* name : std::span(names, count)) {
      REQUIRE(name);
      ASSIGN_OR_RETURN(Tensor tensor, pool->pool.FindTensor(name));
      found.push_back(std::move(tensor));
    }
    return HandOut(found, tensors);
  });
}

int gpumemd_pool_list_tensors(gpumemd_pool* pool, uint64_t capacity,
                              gpumemd_tensor** tensors, uint64_t* count) {
  return Guard([&]() -> absl::Status {
    REQUIRE(pool);
    REQUIRE(count);
    ASSIGN_OR_RETURN(const auto all, pool->pool.ListTensors());
    *count = all.size();
    return HandOut(std::span(all).first(std::min(capacity, *count)), tensors);
  });
}

int gpumemd_tensor_describe(const gpumemd_tensor* tensor,
                            gpumemd_tensor_info* info) {
  return Guard([&] {
    REQUIRE(tensor);
    REQUIRE(info);
    const gpumemd::TensorSpec& spec = tensor->tensor.spec();
    *info = {
        .spec = {spec.name.c_str(), static_cast<int32_t>(spec.dtype),
                 static_cast<int32_t>(spec.shape.size()), spec.shape.data(),
                 spec.strides.data()},
        .data = tensor->tensor.data(),
        .bytes = tensor->tensor.bytes(),
        .gpu = tensor->tensor.device().ordinal(),
        .read_only = tensor->tensor.read_only() ? 1 : 0,
    };
    return absl::OkStatus();
  });
}

void gpumemd_tensors_release(gpumemd_tensor* const* tensors, uint64_t count) {
  if (tensors == nullptr) return;
  for (gpumemd_tensor* tensor : std::span(tensors, count)) delete tensor;
}

int gpumemd_pool_allocate(gpumemd_pool* pool, uint64_t bytes, void* stream,
                          void** block) {
  return Guard([&]() -> absl::Status {
    REQUIRE(pool);
    REQUIRE(block);
    ASSIGN_OR_RETURN(*block, pool->pool.Allocate(bytes, AsStream(stream)));
    return absl::OkStatus();
  });
}

int gpumemd_pool_free(gpumemd_pool* pool, void* block) {
  return Guard([&] {
    REQUIRE(pool);
    return pool->pool.Free(block);
  });
}

int gpumemd_pool_record_stream(gpumemd_pool* pool, void* block, void* stream) {
  return Guard([&] {
    REQUIRE(pool);
    return pool->pool.RecordStream(block, AsStream(stream));
  });
}

int gpumemd_pool_trim(gpumemd_pool* pool) {
  return Guard([&] {
    REQUIRE(pool);
    return pool->pool.Trim();
  });
}

int gpumemd_pool_stats(gpumemd_pool* pool, gpumemd_allocator_stats* stats) {
  return Guard([&] {
    REQUIRE(pool);
    REQUIRE(stats);
    const gpumemd::AllocatorStats now = pool->pool.Stats();
    *stats = {now.allocated_bytes, now.reserved_bytes, now.segments};
    return absl::OkStatus();
  });
}
