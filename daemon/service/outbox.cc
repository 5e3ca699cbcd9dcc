#include "daemon/service/outbox.h"

#include <linux/sockios.h>
#include <sys/ioctl.h>

#include <algorithm>

#include "proto/packets.h"

namespace gpumemd {

int UnreadBytes(int socket) {
  int bytes = 0;
  ioctl(socket, SIOCOUTQ, &bytes);
  return bytes;
}

absl::Status Outbox::Send(int socket, const v1::ControlReply& reply,
                          std::span<const int> descriptors) {
  if (descriptors.size() <= 1) return SendMessage(socket, reply, descriptors);
  // Held while sending, or the socket would pass for one that has been read.
  const std::lock_guard lock(mutex_);
  Refund(socket);
  const uint64_t wanted = descriptors.size() - 1;
  for (auto next = lent_.begin(); next != lent_.end() && spare_ < wanted;) {
    const int other = (next++)->first;
    if (UnreadBytes(other) == 0) Refund(other);
  }
  const uint64_t more = std::min(wanted, spare_);
  RETURN_IF_ERROR(SendMessage(socket, reply, descriptors.first(1 + more)));
  spare_ -= more;
  if (more > 0) lent_[socket] = more;
  return absl::OkStatus();
}

void Outbox::Forget(int socket) {
  const std::lock_guard lock(mutex_);
  Refund(socket);
}

void Outbox::Refund(int socket) {
  if (const auto loan = lent_.extract(socket)) spare_ += loan.mapped();
}

}  // namespace gpumemd
