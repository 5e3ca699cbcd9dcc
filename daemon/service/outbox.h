#ifndef GPUMEMD_DAEMON_SERVICE_OUTBOX_H_
#define GPUMEMD_DAEMON_SERVICE_OUTBOX_H_

#include <cstdint>
#include <map>
#include <mutex>
#include <span>

#include "absl/status/status.h"
#include "gpumemd/v1/control.pb.h"

namespace gpumemd {

// The kernel's memory for what we sent and the client has not read: about
// 1 KiB a packet.
int UnreadBytes(int socket);

// Descriptors that lie unread in a socket count against their sender's limit,
// past which it can send none, to a client or to its keeper. So a reply gets
// one descriptor for certain, and more only from a shared allowance.
// Thread-safe.
class Outbox {
 public:
  explicit Outbox(uint64_t allowance) : spare_(allowance) {}

  // Sends `reply` with at least the first of `descriptors`. The client must
  // have read all earlier descriptors.
  absl::Status Send(int socket, const v1::ControlReply& reply,
                    std::span<const int> descriptors);
  // Call before the socket closes, once nothing lies unread in it.
  void Forget(int socket);

 private:
  // Needs `mutex_`.
  void Refund(int socket);

  std::mutex mutex_;
  uint64_t spare_;
  // By socket, what its last reply took from the allowance.
  std::map<int, uint64_t> lent_;
};

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_SERVICE_OUTBOX_H_
