#include "client/worker/collectives/gloo_collectives.h"

#include <gloo/context.h>
#include <gloo/transport/context.h>
#include <gloo/transport/tcp/device.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>
#include <exception>
#include <mutex>
#include <stdexcept>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/worker/collectives/gloo_sockets.h"
#include "client/worker/collectives/host_reduce.h"
#include "client/worker/collectives/last_words.h"
#include "client/worker/collectives/receipts.h"
#include "client/worker/collectives/sigpipe_guard.h"
#include "platform/status_macros.h"
#include "platform/text.h"

namespace gpumemd {
namespace {

using Kind = Collective::Kind;

// What a reduction holds of its peers' data at a time.
constexpr uint64_t kScratchBytes = 8 << 20;
// How long a rank that leaves waits for the others to have read its data.
constexpr absl::Duration kFarewell = absl::Milliseconds(500);
// LastWords has 0x12, and Receipts 0x14 and 0x15.
constexpr uint64_t kSignatureSlot = uint64_t{0x10} << 56;
constexpr uint64_t kPeerSignatureSlot = uint64_t{0x11} << 56;
constexpr uint64_t kDataSlot = uint64_t{0x13} << 56;
constexpr std::array kKindNames = {
    "all-reduce",     "reduce",     "broadcast",       "all-gather",
    "reduce-scatter", "all-to-all", "send or receive", "barrier"};
constexpr std::array kOpNames = {"sum", "mean", "min", "max", "product"};

// Gloo adds its timeout to a clock, so "for ever" must not overflow that.
std::chrono::milliseconds ToGloo(absl::Duration timeout) {
  return absl::ToChronoMilliseconds(
      std::clamp(timeout, absl::Milliseconds(1), absl::Hours(24 * 20)));
}

// Gloo's own rendezvous makes every rank read every pair's address.
class Mesh final : public gloo::Context {
 public:
  Mesh(int rank, int size) : gloo::Context(rank, size) {}

  absl::Status Connect(const MeshOptions& options, const AddressSwap& swap) {
    setTimeout(ToGloo(options.timeout));
    device_ = gloo::transport::tcp::CreateDevice(options.address.c_str());
    transportContext_ = device_->createContext(rank, size);
    // Gloo waits five times this for a connection. Later waits have their own.
    transportContext_->setTimeout(
        ToGloo(std::min(options.timeout, options.connect_timeout / 5)));
    std::vector<std::string> own(size);
    for (int peer = 0; peer < size; ++peer) {
      if (peer == rank) continue;
      const auto bytes = transportContext_->createPair(peer)->address().bytes();
      own[peer].assign(bytes.begin(), bytes.end());
    }
    ASSIGN_OR_RETURN(const auto theirs, swap(own));
    for (int peer = 0; peer < size; ++peer) {
      if (peer == rank) continue;
      getPair(peer)->connect({theirs[peer].begin(), theirs[peer].end()});
    }
    sockets_ = GlooSockets(own, theirs);
    return absl::OkStatus();
  }

  void HangUp() const { sockets_.ShutDown(); }

 private:
  GlooSockets sockets_;
};

// A call, as far as all its ranks must agree.
struct Signature {
  uint64_t count = 0;
  int32_t kind = 0;
  int32_t dtype = 0;
  int32_t op = 0;
  int32_t root = 0;

  bool operator==(const Signature&) const = default;

  // Calls that differ use different slots, because Gloo ends the process when
  // more arrives than was asked for.
  uint32_t Tag() const {
    const uint64_t mixed =
        (count * 0x9e3779b97f4a7c15U + kind) * 0x9e3779b97f4a7c15U + dtype;
    return (mixed * 0x9e3779b97f4a7c15U) >> 32;
  }

  std::string ToString() const {
    std::string text = kKindNames[kind % kKindNames.size()];
    if (count == 0) return text;
    absl::StrAppend(&text, " of ", count, " ",
                    std::string(DTypeName(static_cast<DType>(dtype))));
    if (op != 0) absl::StrAppend(&text, " by ", kOpNames[op % kOpNames.size()]);
    if (root != 0) absl::StrAppend(&text, " with root ", root);
    return text;
  }
};

struct Transfer {
  int peer;
  const void* data;
  uint64_t bytes;
};
using Transfers = std::vector<Transfer>;

const char* At(const void* data, uint64_t bytes) {
  return static_cast<const char*>(data) + bytes;
}
char* At(void* data, uint64_t bytes) {
  return static_cast<char*>(data) + bytes;
}

class GlooCollectives final : public Collectives {
 public:
  // A group of one has no mesh.
  GlooCollectives(const MeshOptions& options, std::shared_ptr<Mesh> mesh)
      : Collectives(options.rank, options.size),
        timeout_(options.timeout),
        mesh_(std::move(mesh)),
        last_words_(mesh_.get()),
        receipts_(mesh_.get()) {}

  std::string Name() const override { return "Gloo"; }
  absl::Status Synchronize(Stream) override { return status(); }

  absl::Status Run(const Collective& call, Stream) override {
    const std::lock_guard lock(mutex_);
    RETURN_IF_ERROR(status());
    const SigpipeGuard guard;
    absl::Status outcome;
    try {
      // No rank ends an all-gather before all have begun it. So one that has
      // left will never join, and there is no use in waiting for late ones.
      if (call.kind == Kind::kAllGather && last_words_.AnyLeft()) {
        throw std::runtime_error("it has left the group");
      }
      outcome = Agree(call);
      if (outcome.ok()) Perform(call);
    } catch (const std::exception& error) {
      outcome = absl::Status(
          absl::StrContains(error.what(), "Timed out")
              ? absl::StatusCode::kDeadlineExceeded
              : absl::StatusCode::kUnavailable,
          absl::StrCat("a peer has died or stalled, or has met an error (",
                       error.what(), "); form the group again"));
    }
    if (outcome.ok()) return outcome;
    Disconnect();  // Which tells the peers.
    return RecordFailure(outcome);
  }

  void Drain() override {
    const absl::Time deadline = absl::Now() + kFarewell;
    last_words_.Say(LastWords::kFarewell);
    while (last_words_.Awaited() && absl::Now() < deadline) {
      absl::SleepFor(absl::Milliseconds(1));
    }
  }

  Tidings Listen() override { return last_words_.Heard(); }
  void RaiseAlarm() override { last_words_.Say(LastWords::kAlarm); }
  Receipts* receipts() override { return &receipts_; }

  void Shut() override {
    NotifyClosing();
    RecordFailure(Closed()).IgnoreError();
    Interrupt();
    const std::lock_guard lock(mutex_);
    Disconnect();
  }

 private:
  using Buffer = std::unique_ptr<gloo::transport::UnboundBuffer>;

  // Ends the waits of a call that another thread is in. Gloo's own collectives
  // hide their buffers, so all of ours go through Exchange.
  void Interrupt() {
    const std::lock_guard lock(waiting_mutex_);
    for (gloo::transport::UnboundBuffer* buffer : waiting_) {
      buffer->abortWaitRecv();
      buffer->abortWaitSend();
    }
  }

  void Disconnect() {
    last_words_.Stop();
    receipts_.Stop();
    if (mesh_ != nullptr) mesh_->HangUp();
    mesh_.reset();
  }

  // Sends and receives at once. What a rank has for itself is copied.
  void Exchange(const Transfers& sends, const Transfers& receives,
                uint64_t slot) {
    const absl::Time deadline = absl::Now() + timeout_;
    const auto start = [&](const Transfers& transfers, auto begin) {
      std::vector<Buffer> buffers;
      for (const auto& [peer, data, bytes] : transfers) {
        if (peer == rank() || bytes == 0) continue;
        begin(*buffers.emplace_back(
                  mesh_->createUnboundBuffer(const_cast<void*>(data), bytes)),
              peer);
      }
      return buffers;
    };
    const auto incoming =
        start(receives, [&](auto& in, int peer) { in.recv(peer, slot); });
    const auto outgoing =
        start(sends, [&](auto& out, int peer) { out.send(peer, slot); });
    const auto from = std::ranges::find(sends, rank(), &Transfer::peer);
    const auto to = std::ranges::find(receives, rank(), &Transfer::peer);
    if (from != sends.end() && to != receives.end() && from->data != to->data) {
      std::memcpy(const_cast<void*>(to->data), from->data, from->bytes);
    }
    const absl::Cleanup forget = [this] {
      const std::lock_guard lock(waiting_mutex_);
      waiting_.clear();
    };
    {
      const std::lock_guard lock(waiting_mutex_);
      for (const Buffer& in : incoming) waiting_.push_back(in.get());
      for (const Buffer& out : outgoing) waiting_.push_back(out.get());
    }
    bool whole = status().ok();
    for (const Buffer& in : incoming) {
      whole = whole && in->waitRecv(ToGloo(deadline - absl::Now()));
    }
    for (const Buffer& out : outgoing) {
      whole = whole && out->waitSend(ToGloo(deadline - absl::Now()));
    }
    if (!whole) throw std::runtime_error("interrupted");
  }

  // Each rank shows its call to the next, or a sender to its receiver.
  absl::Status Agree(const Collective& call) {
    const Signature own = {call.count, static_cast<int32_t>(call.kind),
                           static_cast<int32_t>(call.dtype),
                           static_cast<int32_t>(call.op), call.root};
    tag_ = own.Tag();
    const bool paired = call.kind == Kind::kSendReceive;
    const int to = paired ? call.to : (rank() + 1) % size();
    const int from = paired ? call.from : (rank() + size() - 1) % size();
    Signature theirs = own;
    Exchange({{to, &own, to < 0 ? 0 : sizeof(own)}},
             {{from, &theirs, from < 0 ? 0 : sizeof(theirs)}},
             paired ? kPeerSignatureSlot : kSignatureSlot);
    if (theirs == own) return absl::OkStatus();
    return absl::FailedPreconditionError(
        absl::StrCat("rank ", rank(), " is in a ", own.ToString(), " and rank ",
                     from, " in a ", theirs.ToString(),
                     "; all ranks must make the same calls in the same order"));
  }

  void Move(const Transfers& sends, const Transfers& receives) {
    Exchange(sends, receives, kDataSlot | tag_);
  }

  void Perform(const Collective& call) {
    Transfers sends;
    Transfers receives;
    const uint64_t bytes = call.count;
    switch (call.kind) {
      case Kind::kAllReduce:
      case Kind::kReduce:
      case Kind::kReduceScatter:
        return Reduce(call);
      case Kind::kAllGather:
      case Kind::kAllToAll:
        for (int peer = 0; peer < size(); ++peer) {
          const uint64_t part = call.kind == Kind::kAllToAll ? peer : 0;
          sends.push_back({peer, At(call.send, part * bytes), bytes});
          receives.push_back({peer, At(call.receive, peer * bytes), bytes});
        }
        return Move(sends, receives);
      case Kind::kSendReceive:
        return Move({{call.to, call.send, call.to < 0 ? 0 : bytes}},
                    {{call.from, call.receive, call.from < 0 ? 0 : bytes}});
      case Kind::kBroadcast:
        return Broadcast(call);
      case Kind::kBarrier:
        return Barrier();
    }
  }

  // Those who have the data double in each round.
  void Broadcast(const Collective& call) {
    const int place = (rank() - call.root + size()) % size();
    for (int have = 1; have < size(); have *= 2) {
      if (place < have && place + have < size()) {
        Move({{(rank() + have) % size(), call.receive, call.count}}, {});
      } else if (place >= have && place < 2 * have) {
        Move({},
             {{(rank() - have + size()) % size(), call.receive, call.count}});
      }
    }
  }

  // Those whom a rank has heard of double in each round.
  void Barrier() {
    const char sent = 0;
    char received = 0;
    for (int step = 1; step < size(); step *= 2) {
      Move({{(rank() + step) % size(), &sent, 1}},
           {{(rank() - step + size()) % size(), &received, 1}});
    }
  }

  // Each rank reduces a share, from every rank's copy of it. Unlike in Gloo's
  // ring, which sends as many bytes, an element is rounded only at the end, and
  // its result does not depend on where in the buffer it lies.
  void Reduce(const Collective& call) {
    const uint64_t element = DTypeSize(call.dtype);
    const bool scatter = call.kind == Kind::kReduceScatter;
    const uint64_t total = call.count * (scatter ? size() : 1);
    const uint64_t share = (total + size() - 1) / size();
    const uint64_t piece = std::min(
        share, std::max<uint64_t>(kScratchBytes / element / size(), 1));
    scratch_.resize(
        std::max(scratch_.size(), piece * element * size() / 8 + 1));
    for (uint64_t done = 0; done < share; done += piece) {
      // Where a rank's piece of this round lies in a whole buffer.
      const auto piece_of = [&](int owner, const void* whole) -> Transfer {
        const uint64_t first = std::min(owner * share + done, total);
        const uint64_t length = std::min({piece, share - done, total - first});
        return {owner, At(whole, first * element), length * element};
      };
      const Transfer own = piece_of(rank(), call.send);
      Transfers sends;
      Transfers receives;
      std::vector<const void*> rows;
      for (int peer = 0; peer < size(); ++peer) {
        rows.push_back(peer == rank() ? own.data : Row(peer, piece * element));
        sends.push_back(piece_of(peer, call.send));
        receives.push_back({peer, rows.back(), own.bytes});
      }
      Move(sends, receives);
      void* result = scatter ? At(call.receive, done * element)
                             : Row(rank(), piece * element);
      ReduceRows(rows, result, own.bytes / element, call.dtype, call.op);
      if (scatter) continue;
      const bool to_all = call.kind == Kind::kAllReduce;
      sends.clear();
      receives.clear();
      for (int peer = 0; peer < size(); ++peer) {
        if (to_all || peer == call.root) {
          sends.push_back({peer, result, own.bytes});
        }
        if (to_all || rank() == call.root) {
          receives.push_back(piece_of(peer, call.receive));
        }
      }
      Move(sends, receives);
    }
  }

  char* Row(int peer, uint64_t bytes) {
    return At(scratch_.data(), peer * bytes);
  }

  const absl::Duration timeout_;
  std::mutex mutex_;
  std::shared_ptr<Mesh> mesh_;
  LastWords last_words_;
  Receipts receipts_;
  std::mutex waiting_mutex_;
  std::vector<gloo::transport::UnboundBuffer*> waiting_;
  std::vector<uint64_t> scratch_;
  uint32_t tag_ = 0;  // Of the call in progress.
};

}  // namespace

absl::StatusOr<std::unique_ptr<Collectives>> ConnectGloo(
    const MeshOptions& options, const AddressSwap& swap) {
  const SigpipeGuard guard;  // Gloo's own thread starts here.
  std::shared_ptr<Mesh> mesh;
  try {
    if (options.size == 1) {
      RETURN_IF_ERROR(swap({""}).status());
    } else {
      mesh = std::make_shared<Mesh>(options.rank, options.size);
      RETURN_IF_ERROR(mesh->Connect(options, swap));
    }
    return {std::make_unique<GlooCollectives>(options, std::move(mesh))};
  } catch (const std::exception& error) {
    return absl::UnavailableError(
        absl::StrCat("the ranks could not connect (", error.what(),
                     "); check that the others can reach this one at ",
                     Quote(options.address), ", or give it another address"));
  }
}

}  // namespace gpumemd
