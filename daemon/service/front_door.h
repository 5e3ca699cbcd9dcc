#ifndef GPUMEMD_DAEMON_SERVICE_FRONT_DOOR_H_
#define GPUMEMD_DAEMON_SERVICE_FRONT_DOOR_H_

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "absl/status/statusor.h"
#include "daemon/event_loop.h"
#include "daemon/node/clients.h"
#include "daemon/node/node.h"
#include "daemon/service/control_session.h"
#include "daemon/service/grpc_server.h"

namespace gpumemd {

// The daemon's Unix sockets. It accepts connections, tells their tenants,
// counts them, and passes them on. Call it without the node's lock.
class FrontDoor {
 public:
  struct Parts {
    Node& node;
    Clients& clients;
    GrpcServer& memory_server;
    GrpcServer& admin_server;
    // Called under the node's lock when a new daemon asks to take over.
    std::function<absl::Status()> hand_over;
  };

  // `loop` must stop before this is destroyed.
  FrontDoor(Parts parts, EventLoop& loop)
      : parts_(std::move(parts)), loop_(loop) {}

  // Opens the sockets that `config` calls for, and closes the others.
  absl::Status Configure(const Config& config);
  // Otherwise they stay, and tell clients that a daemon may be back.
  void RemoveSocketFiles();

 private:
  enum class Kind { kControl, kClient, kAdmin };

  struct Entrance {
    Kind kind = Kind::kControl;
    // Empty where the caller's credentials decide.
    std::string tenant;
    UniqueFd socket;
    EventLoop::Watch watch;
  };

  struct Connection {
    std::pair<std::string, Kind> account;
    std::shared_ptr<UniqueFd> socket;
    // Null for gRPC's, whose end we only watch for.
    std::unique_ptr<ControlSession> session;
    EventLoop::Watch watch;
  };

  absl::Status Open(const std::string& path, Kind kind,
                    const std::string& tenant);
  void OnCaller(const std::string& path);
  absl::Status Admit(const Entrance& entrance, UniqueFd& socket);
  void OnConnectionEvent(uint64_t id);

  const Parts parts_;
  EventLoop& loop_;
  // Taken before the node's lock.
  std::mutex mutex_;
  std::map<std::string, Entrance> entrances_;
  uint64_t last_connection_ = 0;
  std::map<uint64_t, Connection> connections_;
  std::map<std::pair<std::string, Kind>, uint64_t> counts_;
};

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_SERVICE_FRONT_DOOR_H_
