#include "platform/socket.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <cstring>

#include "absl/time/clock.h"
#include "platform/errors.h"
#include "platform/status_macros.h"
#include "platform/text.h"

namespace gpumemd {
namespace {

constexpr int kSocketFlags = SOCK_CLOEXEC | SOCK_NONBLOCK;

struct alignas(cmsghdr) ControlBuffer {
  std::array<char, CMSG_SPACE(kMaxPacketDescriptors * sizeof(int))> bytes{};
};

// Calls bind or connect. An address holds only 107 bytes, so a longer path is
// reached through a descriptor of its directory.
absl::StatusOr<UniqueFd> OpenSocket(const std::string& path, int type,
                                    int (*attach)(int, const sockaddr*,
                                                  socklen_t),
                                    const std::string& verb) {
  const std::string action = verb + " " + Quote(path);
  sockaddr_un address{.sun_family = AF_UNIX};
  std::string short_path = path;
  UniqueFd directory;
  if (const size_t slash = path.rfind('/');
      path.size() >= sizeof(address.sun_path) && slash != std::string::npos) {
    directory.Reset(open(path.substr(0, slash).c_str(), O_PATH | O_CLOEXEC));
    if (!directory.valid()) return ErrnoError(action);
    short_path =
        "/proc/self/fd/" + std::to_string(directory.get()) + path.substr(slash);
  }
  short_path.copy(address.sun_path, sizeof(address.sun_path) - 1);
  UniqueFd fd(socket(AF_UNIX, type | kSocketFlags, 0));
  if (!fd.valid() || attach(fd.get(), reinterpret_cast<sockaddr*>(&address),
                            sizeof(address)) != 0) {
    return ErrnoError(action);
  }
  return fd;
}

}  // namespace

absl::StatusOr<UniqueFd> Listen(const std::string& path, int type,
                                mode_t mode) {
  const std::string draft = path + ".new";
  unlink(draft.c_str());
  ASSIGN_OR_RETURN(UniqueFd fd, OpenSocket(draft, type, bind, "create"));
  if (fchmodat(AT_FDCWD, draft.c_str(), mode, AT_SYMLINK_NOFOLLOW) != 0 ||
      listen(fd.get(), SOMAXCONN) != 0 ||
      rename(draft.c_str(), path.c_str()) != 0) {
    return ErrnoError("listen on " + Quote(path));
  }
  return fd;
}

absl::StatusOr<UniqueFd> ConnectTo(const std::string& path, int type) {
  return OpenSocket(path, type, connect, "connect to");
}

UniqueFd Accept(int listener) {
  return UniqueFd(accept4(listener, nullptr, nullptr, kSocketFlags));
}

absl::StatusOr<std::pair<UniqueFd, UniqueFd>> PacketSocketPair() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | kSocketFlags, 0, ends.data()) != 0) {
    return ErrnoError("create a socket pair");
  }
  return std::pair(UniqueFd(ends[0]), UniqueFd(ends[1]));
}

absl::StatusOr<ucred> PeerCredentials(int socket) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) {
    return ErrnoError("read the peer's credentials");
  }
  return peer;
}

bool AwaitReadable(int fd, absl::Duration timeout) {
  const absl::Time deadline = absl::Now() + timeout;
  pollfd request{.fd = fd, .events = POLLIN};
  while (true) {
    const timespec left = absl::ToTimespec(
        std::clamp(timeout, absl::ZeroDuration(), absl::Hours(1)));
    if (ppoll(&request, 1, &left, nullptr) > 0) return true;
    timeout = deadline - absl::Now();
    if (timeout <= absl::ZeroDuration()) return false;
  }
}

absl::Status SendPacket(int socket, std::string_view bytes,
                        std::span<const int> descriptors) {
  if (bytes.size() > kMaxPacketBytes ||
      descriptors.size() > kMaxPacketDescriptors) {
    return absl::InternalError("a packet is too large to send");
  }
  iovec data{const_cast<char*>(bytes.data()), bytes.size()};
  msghdr message{.msg_iov = &data, .msg_iovlen = 1};
  ControlBuffer control;
  if (!descriptors.empty()) {
    message.msg_control = control.bytes.data();
    message.msg_controllen = CMSG_SPACE(descriptors.size_bytes());
    cmsghdr* header = CMSG_FIRSTHDR(&message);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    header->cmsg_len = CMSG_LEN(descriptors.size_bytes());
    std::memcpy(CMSG_DATA(header), descriptors.data(),
                descriptors.size_bytes());
  }
  if (sendmsg(socket, &message, MSG_NOSIGNAL | MSG_DONTWAIT) < 0) {
    if (errno == ETOOMANYREFS) {
      return absl::ResourceExhaustedError(
          "too many descriptors lie unread in this user's sockets; end the "
          "client that does not read them, or raise `ulimit -n`");
    }
    return absl::UnavailableError(ErrnoError("send to the peer").message());
  }
  return absl::OkStatus();
}

absl::StatusOr<Packet> ReceivePacket(int socket, absl::Duration timeout) {
  if (!AwaitReadable(socket, timeout)) {
    return absl::DeadlineExceededError("the peer did not answer in time");
  }
  std::array<char, kMaxPacketBytes> buffer;
  iovec data{buffer.data(), buffer.size()};
  ControlBuffer control;
  msghdr message{.msg_iov = &data,
                 .msg_iovlen = 1,
                 .msg_control = control.bytes.data(),
                 .msg_controllen = control.bytes.size()};
  constexpr int kFlags = MSG_CMSG_CLOEXEC | MSG_DONTWAIT;
  ssize_t size = recvmsg(socket, &message, kFlags);
  // A peer that closed without reading may have left a last word behind.
  if (size < 0 && errno == ECONNRESET) size = recvmsg(socket, &message, kFlags);
  Packet packet;
  for (cmsghdr* header = size < 0 ? nullptr : CMSG_FIRSTHDR(&message);
       header != nullptr; header = CMSG_NXTHDR(&message, header)) {
    if (header->cmsg_type != SCM_RIGHTS) continue;
    for (size_t at = 0; CMSG_LEN(at) < header->cmsg_len; at += sizeof(int)) {
      int fd = -1;
      std::memcpy(&fd, CMSG_DATA(header) + at, sizeof(fd));
      packet.descriptors.emplace_back(fd);
    }
  }
  if (size <= 0) return absl::UnavailableError("the peer closed the socket");
  if ((message.msg_flags & MSG_CTRUNC) != 0) {
    return absl::ResourceExhaustedError(
        "this process has no room for more descriptors; raise `ulimit -n`");
  }
  if ((message.msg_flags & MSG_TRUNC) != 0) {
    return absl::ResourceExhaustedError("a packet exceeds the limit of 16 KiB");
  }
  packet.bytes.assign(buffer.data(), size);
  return packet;
}

}  // namespace gpumemd
