#include "client/worker/collectives/deliveries.h"

namespace gpumemd {

using Kind = Collective::Kind;

void Deliveries::Started(const Collective& call, bool captured) {
  const bool paired = call.kind == Kind::kSendReceive;
  const bool one_way =
      paired || call.kind == Kind::kBroadcast || call.kind == Kind::kReduce;
  for (int peer = 0; peer < std::ssize(sent_); ++peer) {
    if ((paired && peer != call.to) || sent_[peer] == kUncounted) continue;
    if (!captured) {
      ++sent_[peer];
    } else if (one_way) {
      sent_[peer] = kUncounted;
    }
  }
}

void Deliveries::Finished(const Collective& call) {
  for (int peer = 0; peer < std::ssize(received_); ++peer) {
    if (call.kind != Kind::kSendReceive || peer == call.from) ++received_[peer];
  }
}

}  // namespace gpumemd
