// How ranks agree on a commit without the host, for CPU and GPU.

#ifndef GPUMEMD_KERNELS_VOTE_H_
#define GPUMEMD_KERNELS_VOTE_H_

#include <cstdint>

#include "kernels/float_type.h"

namespace gpumemd::kernels {

// A word that is 0 until a vote fails, and never again afterwards. A launch
// that is given a closed gate does nothing. Null is always open.
using Gate = const uint32_t*;

GPUMEMD_PORTABLE bool IsClosed(Gate gate) {
  return gate != nullptr && *gate != 0;
}

// An aborted collective leaves stale words in its output, so no two ranks or
// rounds may have the same ballot. Never 0.
GPUMEMD_PORTABLE uint64_t Ballot(uint64_t round, uint32_t rank) {
  uint64_t x = round * 0x9E3779B97F4A7C15 + rank;
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return (x ^ x >> 31) | 1;
}

// One launch between two all-gathers of `ballots`.
struct Tally {
  uint32_t* gate;
  // Shared with the host. It is set with the gate; and if the host sets it, the
  // next launch closes the gate.
  volatile uint32_t* alarm;
  uint64_t* ballots;  // One per rank.
  uint32_t rank;
  uint32_t ranks;
  // If set, closes the gate unless all have voted in the round before.
  bool count;
  uint64_t round;  // This rank then votes in it, unless the gate is closed.
  uint64_t* word;  // Optional; becomes `value`, unless the gate is closed.
  uint64_t value;
};

// Whether every `stride`th ballot from `first` is as it should be.
GPUMEMD_PORTABLE bool AllVoted(const Tally& tally, uint32_t first,
                               uint32_t stride) {
  for (uint32_t i = first; tally.count && i < tally.ranks; i += stride) {
    if (tally.ballots[i] != Ballot(tally.round - 1, i)) return false;
  }
  return true;
}

// Casts the next ballot, and returns whether to store the word.
GPUMEMD_PORTABLE bool Conclude(const Tally& tally, bool all_voted) {
  if (!all_voted || *tally.alarm != 0) {
    *tally.gate = 1;
    *tally.alarm = 1;
  }
  const bool open = !IsClosed(tally.gate);
  tally.ballots[tally.rank] = open ? Ballot(tally.round, tally.rank) : 0;
  return open && tally.word != nullptr;
}

}  // namespace gpumemd::kernels

#endif  // GPUMEMD_KERNELS_VOTE_H_
