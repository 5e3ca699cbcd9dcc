#ifndef GPUMEMD_CLIENT_H_
#define GPUMEMD_CLIENT_H_

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "gpumemd/device.h"
#include "gpumemd/pool.h"

namespace gpumemd {

struct ClientOptions {
  // The daemon's socket directory. Empty means $GPUMEMD_DIR, or else the
  // user's own daemon or the node's, whichever is running.
  std::string directory;
};

struct PoolOptions {
  // A durable pool stays until it is deleted; any other goes with its last
  // lease.
  bool durable = false;
  bool read_only = false;
  // Whether this process allocates new GPU segments itself and hands them to
  // the daemon, which NCCL needs in order to share them with peers.
  bool adopt = false;
  // How long to wait for a live writer to end before refusing. One that is
  // already dying is always waited for.
  absl::Duration wait = absl::ZeroDuration();
  // Called about every 100 ms during any wait, with what is awaited. Returning
  // false gives up with CANCELLED.
  std::function<bool(std::string_view reason)> on_wait;
  // Set when the pool is created.
  std::map<std::string, std::string> labels;
};

// A connection to the daemon. Copies share it, and pools outlive it.
// Thread-safe. A forked child must connect for itself.
class Client {
 public:
  class Impl;

  // UNAVAILABLE if no daemon is running.
  static absl::StatusOr<Client> Connect(const ClientOptions& options = {});

  // Opens the pool and maps its tensors; a writer creates the pool if there is
  // none. Opening a pool that this process holds already shares that lease.
  // A writer gets its lease only when the previous writer's GPU work has ended.
  //
  //   FAILED_PRECONDITION  Another live process writes it, or it lies on
  //                        another device.
  //   NOT_FOUND            No such device, or no such pool for a reader.
  absl::StatusOr<Pool> OpenPool(std::string_view name, Device device,
                                const PoolOptions& options = {});

 private:
  explicit Client(std::shared_ptr<Impl> impl);

  std::shared_ptr<Impl> impl_;
};

}  // namespace gpumemd

#endif  // GPUMEMD_CLIENT_H_
