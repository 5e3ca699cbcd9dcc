#ifndef GPUMEMD_PLATFORM_SOCKET_H_
#define GPUMEMD_PLATFORM_SOCKET_H_

#include <sys/socket.h>
#include <sys/types.h>

#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "platform/unique_fd.h"

// Unix sockets. `type` is SOCK_STREAM or SOCK_SEQPACKET. A path's directory
// may be of any length. All sockets are non-blocking and closed on exec.
namespace gpumemd {

inline constexpr size_t kMaxPacketBytes = 16384;
// The kernel's limit.
inline constexpr size_t kMaxPacketDescriptors = 253;

// Replaces whatever is at `path` in one step.
absl::StatusOr<UniqueFd> Listen(const std::string& path, int type, mode_t mode);

// NOT_FOUND if there is no socket; UNAVAILABLE if nobody accepts there.
absl::StatusOr<UniqueFd> ConnectTo(const std::string& path, int type);

// Invalid if no connection waits.
UniqueFd Accept(int listener);

absl::StatusOr<std::pair<UniqueFd, UniqueFd>> PacketSocketPair();

absl::StatusOr<ucred> PeerCredentials(int socket);

// Whether `fd` became readable, or its peer closed it, within `timeout`.
bool AwaitReadable(int fd, absl::Duration timeout);

struct Packet {
  std::string bytes;
  std::vector<UniqueFd> descriptors;
};

// Never blocks: UNAVAILABLE if the peer is gone or is not reading. `bytes`
// must not be empty.
absl::Status SendPacket(int socket, std::string_view bytes,
                        std::span<const int> descriptors = {});

//   UNAVAILABLE         The peer is gone.
//   DEADLINE_EXCEEDED   Nothing came.
//   RESOURCE_EXHAUSTED  Bytes or descriptors did not fit, and are lost.
absl::StatusOr<Packet> ReceivePacket(int socket, absl::Duration timeout);

}  // namespace gpumemd

#endif  // GPUMEMD_PLATFORM_SOCKET_H_
