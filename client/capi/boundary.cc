#include "client/capi/boundary.h"

#include <exception>
#include <new>
#include <string>

namespace gpumemd::capi {
namespace {

thread_local std::string last_message;
thread_local const char* last_error = "";

int Fail(absl::StatusCode code, std::string_view message) noexcept {
  try {
    last_message = message;
    last_error = last_message.c_str();
  } catch (const std::bad_alloc&) {
    last_error = "the host is out of memory";
  }
  return static_cast<int>(code);
}

}  // namespace

int Guard(absl::FunctionRef<absl::Status()> body) noexcept {
  try {
    const absl::Status status = body();
    if (status.ok()) return 0;
    return Fail(status.code(),
                {status.message().data(), status.message().size()});
  } catch (const std::bad_alloc&) {
    return Fail(absl::StatusCode::kResourceExhausted,
                "the host is out of memory; check the sizes and counts");
  } catch (const std::exception& error) {
    return Fail(absl::StatusCode::kInternal, error.what());
  }
}

absl::StatusOr<std::vector<TensorSpec>> ToSpecs(
    const gpumemd_tensor_spec* specs, uint64_t count) {
  REQUIRE_ARRAY(specs, count);
  std::vector<TensorSpec> converted(count);
  for (uint64_t i = 0; i < count; ++i) {
    const gpumemd_tensor_spec& spec = specs[i];
    REQUIRE(spec.name);
    if (spec.rank < 0) return absl::InvalidArgumentError("a rank is negative");
    REQUIRE_ARRAY(spec.shape, spec.rank);
    converted[i] = {spec.name,
                    static_cast<DType>(spec.dtype),
                    {spec.shape, spec.shape + spec.rank}};
    if (spec.strides != nullptr) {
      converted[i].strides.assign(spec.strides, spec.strides + spec.rank);
    }
  }
  return converted;
}

std::function<bool(std::string_view)> ToWaitCallback(
    gpumemd_wait_callback callback, void* context) {
  if (callback == nullptr) return {};
  return [callback, context](std::string_view reason) {
    return callback(std::string(reason).c_str(), context) != 0;
  };
}

}  // namespace gpumemd::capi

const char* gpumemd_last_error() { return gpumemd::capi::last_error; }

const char* gpumemd_version() { return GPUMEMD_LIBRARY_VERSION; }
