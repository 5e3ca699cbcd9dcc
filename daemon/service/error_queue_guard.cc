// When a connection fails, gRPC reads its TCP error queue. A Unix socket has
// none, and gives its data instead, with any descriptors that the client has
// attached. gRPC never closes those, so any client could use up the daemon's.
// We ask for nothing that the queue carries, so in this program it is empty.
#include <dlfcn.h>
#include <sys/socket.h>

#include <cerrno>

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" ssize_t recvmsg(int socket, msghdr* message, int flags) {
  static const auto next =
      reinterpret_cast<decltype(&recvmsg)>(dlsym(RTLD_NEXT, "recvmsg"));
  if ((flags & MSG_ERRQUEUE) == 0) return next(socket, message, flags);
  errno = EAGAIN;
  return -1;
}
