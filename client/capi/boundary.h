// What the C ABI's functions share: its handles, and the way across it.

#ifndef GPUMEMD_CLIENT_CAPI_BOUNDARY_H_
#define GPUMEMD_CLIENT_CAPI_BOUNDARY_H_

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "gpumemd/client.h"
#include "gpumemd/communicator.h"
#include "gpumemd/fused_optimizer.h"
#include "gpumemd/gpumemd.h"
#include "platform/status_macros.h"

struct gpumemd_client {
  gpumemd::Client client;
};
struct gpumemd_pool {
  gpumemd::Pool pool;
};
struct gpumemd_tensor {
  gpumemd::Tensor tensor;
};
struct gpumemd_optimizer {
  gpumemd::FusedOptimizer optimizer;
  std::string product_library = optimizer.product_library();
};
struct gpumemd_communicator {
  gpumemd::Communicator communicator;
};

// In a Guard's body: refuses a null argument by name.
#define REQUIRE(pointer)                                      \
  do {                                                        \
    if ((pointer) == nullptr) {                               \
      return absl::InvalidArgumentError(#pointer " is null"); \
    }                                                         \
  } while (false)
#define REQUIRE_ARRAY(pointer, count) \
  if ((count) != 0) REQUIRE(pointer)

namespace gpumemd::capi {

// Runs `body`, and turns its failure or exception into a code and this
// thread's last error.
int Guard(absl::FunctionRef<absl::Status()> body) noexcept;

inline Stream AsStream(void* stream) { return static_cast<Stream>(stream); }

absl::StatusOr<std::vector<TensorSpec>> ToSpecs(
    const gpumemd_tensor_spec* specs, uint64_t count);

// `what` is as "the wait".
inline absl::StatusOr<absl::Duration> ToDuration(const std::string& what,
                                                 double seconds) {
  if (seconds >= 0) return absl::Seconds(seconds);
  return absl::InvalidArgumentError(what + " must be 0 seconds or more");
}

// Empty for a null callback.
std::function<bool(std::string_view)> ToWaitCallback(
    gpumemd_wait_callback callback, void* context);

}  // namespace gpumemd::capi

#endif  // GPUMEMD_CLIENT_CAPI_BOUNDARY_H_
