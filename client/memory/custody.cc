#include "client/memory/custody.h"

#include <unistd.h>

#include <utility>

#include "client/memory/local_devices.h"
#include "client/memory/open_pools.h"
#include "platform/directory.h"
#include "platform/socket.h"
#include "platform/status_macros.h"
#include "proto/times.h"

namespace gpumemd {

absl::Status TakeCustody(Pool& pool,
                         const std::map<std::string, std::string>& labels,
                         absl::Duration ttl) {
  v1::KeepPoolRequest request;
  request.mutable_labels()->insert(labels.begin(), labels.end());
  if (ttl != absl::InfiniteDuration()) *request.mutable_ttl() = ToProto(ttl);
  return pool.impl().TakeCustody(std::move(request));
}

absl::Status AddLabels(Pool& pool,
                       const std::map<std::string, std::string>& labels) {
  v1::KeepPoolRequest request;
  request.mutable_labels()->insert(labels.begin(), labels.end());
  return pool.impl().ChangeSettings(std::move(request));
}

absl::StatusOr<Pool> MakeLostPool(Client& client, const std::string& name,
                                  Device device, const PoolOptions& options) {
  ASSIGN_OR_RETURN(LocalDevice* const local, LocalDeviceOf(device));
  v1::Pool settings;
  settings.set_device(local->info().id);
  settings.set_durable(options.durable);
  settings.mutable_labels()->insert(options.labels.begin(),
                                    options.labels.end());
  if (options.ttl != absl::InfiniteDuration()) {
    *settings.mutable_ttl() = ToProto(options.ttl);
  }
  Pool pool(client.impl().MakePool(*local, {.name = name,
                                            .device = device,
                                            .writer = true,
                                            .room_ahead = options.room_ahead,
                                            .labels = options.labels}));
  pool.impl().TakeCustody(std::move(settings));
  return pool;
}

bool IsAheadOfDaemon(const Pool& pool) { return pool.impl().ahead(); }

absl::StatusOr<Standing> AskStanding(Pool& pool) {
  return pool.impl().AskStanding();
}

absl::Status Reclaim(Client& client, Pool& pool, Standing standing) {
  if (standing == Standing::kKept) return absl::OkStatus();
  return standing == Standing::kDeleted ? pool.impl().Undelete()
                                        : client.impl().Reopen(pool.impl());
}

absl::Status HandBack(Pool& pool) { return pool.impl().HandBack(); }

std::optional<uint64_t> PollDaemon(Client& client) {
  Connection& connection = client.impl().connection();
  if (connection.LinkAtHand() == nullptr) return std::nullopt;
  return connection.nudges();
}

bool ReachDaemon(Client& client) {
  const auto poll = [](Link& link) {
    return link.Poll() ? absl::OkStatus() : absl::UnavailableError("it left");
  };
  return client.impl().connection().Attempt(poll, absl::ZeroDuration()).ok();
}

Keeper FindKeeper(Client& client) {
  const std::string& directory = client.impl().connection().directory();
  // Only a daemon that has freed all pools takes its sockets away.
  if (access((directory + kControlSocket).c_str(), F_OK) != 0) {
    return Keeper::kGone;
  }
  const absl::Status status =
      ConnectTo(directory + kKeeperSocket, SOCK_SEQPACKET).status();
  if (status.ok()) return Keeper::kRunning;
  return absl::IsUnavailable(status) ? Keeper::kGone : Keeper::kUnknown;
}

}  // namespace gpumemd
