#include "client/worker/collectives/receipts.h"

#include <atomic>
#include <exception>

#include "client/worker/collectives/sigpipe_guard.h"

namespace gpumemd {
namespace {

constexpr uint64_t kRequestSlot = uint64_t{0x14} << 56;
constexpr uint64_t kAnswerSlot = uint64_t{0x15} << 56;

// Gloo's thread writes the messages that come in.
uint64_t Read(uint64_t& word) { return std::atomic_ref(word).load(); }

}  // namespace

Receipts::Receipts(gloo::Context* mesh) {
  if (mesh == nullptr) return;
  rank_ = mesh->rank;
  peers_.resize(mesh->size);
  buffer_ =
      mesh->createUnboundBuffer(peers_.data(), peers_.size() * sizeof(Peer));
  for (int rank = 0; rank < mesh->size; ++rank) {
    if (rank == rank_) continue;
    const Peer& peer = peers_[rank];
    buffer_->recv(rank, kRequestSlot, OffsetOf(peer.request), sizeof(Message));
    buffer_->recv(rank, kAnswerSlot, OffsetOf(peer.answer), sizeof(Message));
  }
}

bool Receipts::Collect(std::span<const uint64_t> sent) {
  const std::lock_guard lock(mutex_);
  bool complete = true;
  for (int rank = 0; buffer_ != nullptr && rank < std::ssize(peers_); ++rank) {
    if (rank == rank_) continue;
    Peer& peer = peers_[rank];
    Send(rank, kRequestSlot, peer.own_request, sent[rank]);
    complete = complete && (sent[rank] == 0 || Read(peer.answer.arrived) != 0 ||
                            Read(peer.request.arrived) != 0);
  }
  return complete;
}

void Receipts::Give(std::span<const uint64_t> received) {
  const std::lock_guard lock(mutex_);
  for (int rank = 0; buffer_ != nullptr && rank < std::ssize(peers_); ++rank) {
    Peer& peer = peers_[rank];
    if (Read(peer.request.arrived) != 0 &&
        Read(peer.request.calls) <= received[rank]) {
      Send(rank, kAnswerSlot, peer.own_answer, received[rank]);
    }
  }
}

void Receipts::Stop() {
  const std::lock_guard lock(mutex_);
  buffer_.reset();
}

void Receipts::Send(int peer, uint64_t slot, Message& message, uint64_t calls) {
  if (message.arrived != 0) return;
  message = {calls, 1};
  const SigpipeGuard guard;
  try {
    buffer_->send(peer, slot, OffsetOf(message), sizeof(Message));
  } catch (const std::exception&) {
    return;  // That peer has gone.
  }
}

size_t Receipts::OffsetOf(const Message& message) const {
  return reinterpret_cast<const char*>(&message) -
         reinterpret_cast<const char*>(peers_.data());
}

}  // namespace gpumemd
