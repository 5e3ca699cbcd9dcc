#ifndef GPUMEMD_CLIENT_WORKER_COLLECTIVES_RECEIPTS_H_
#define GPUMEMD_CLIENT_WORKER_COLLECTIVES_RECEIPTS_H_

#include <gloo/context.h>
#include <gloo/transport/unbound_buffer.h>

#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

namespace gpumemd {

// Tells a rank that is closing when its peers have its data. NCCL ends a send's
// kernel once the data is in a local buffer, and an abort drops that buffer.
//
// The closing rank tells each peer how many calls had data for it. The peer
// answers once it has finished that many, so it need not close too. Spans have
// an entry for each rank. Thread-safe; no call waits.
class Receipts {
 public:
  // A group of one has no mesh. Throws what Gloo throws.
  explicit Receipts(gloo::Context* mesh);

  // Asks the peers, unless it has before. That also answers them, since this
  // rank will receive no more. Returns whether all that got data have answered.
  bool Collect(std::span<const uint64_t> sent);
  // Answers the peers whose calls are all among those `received`.
  void Give(std::span<const uint64_t> received);
  // Call it before the mesh goes.
  void Stop();

 private:
  // `arrived` is last, so that `calls` is complete once it is set.
  struct Message {
    uint64_t calls = 0;
    uint64_t arrived = 0;
  };
  struct Peer {
    Message own_request;
    Message own_answer;
    Message request;
    Message answer;
  };

  // Sends one of `peers_`' messages, unless it has before.
  void Send(int peer, uint64_t slot, Message& message, uint64_t calls);
  size_t OffsetOf(const Message& message) const;

  std::mutex mutex_;
  int rank_ = 0;
  std::vector<Peer> peers_;
  std::unique_ptr<gloo::transport::UnboundBuffer> buffer_;  // Over `peers_`.
};

}  // namespace gpumemd

#endif  // GPUMEMD_CLIENT_WORKER_COLLECTIVES_RECEIPTS_H_
