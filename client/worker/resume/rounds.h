// The round in which the ranks confirm a commit and plan their host copies.
// These functions do no I/O.

#ifndef GPUMEMD_CLIENT_WORKER_RESUME_ROUNDS_H_
#define GPUMEMD_CLIENT_WORKER_RESUME_ROUNDS_H_

#include <array>
#include <cstdint>
#include <optional>
#include <span>

#include "absl/time/time.h"
#include "client/worker/state/commit.h"

namespace gpumemd::resume {

// What a rank says once its device has passed the commit. The ranks exchange
// these as bytes.
struct Answer {
  struct Slot {
    state::CommitId id;  // A sequence of 0 for an empty one.
    // For a file writer or a reader outside the job, or through an outage.
    bool held = false;
  };

  state::CommitId id;
  uint64_t purpose = 0;  // Ranks that make different calls differ in it.
  std::array<Slot, 2> slots;
  uint64_t interval = 1;  // The commits that it wants between two copies.
  bool aborted = false;   // It has seen a collective aborted.
  bool diverged = false;
  bool busy = false;        // Its copying thread is at work.
  bool wants_copy = false;  // Sooner than planned.
};

struct Verdict {
  // Unless all ranks meant one commit and none saw an abort, neither this nor
  // any later commit counts.
  bool in_step = true;
  std::optional<int> aborted_rank;
  std::optional<int> diverged_rank;
  // The newest commit that all ranks have in a slot. Each keeps that slot.
  state::CommitId common;
  // Whether every rank is free to fill its other slot.
  bool may_copy = true;
  bool wants_copy = false;
  uint64_t interval = 1;

  bool confirmed() const { return in_step && !aborted_rank; }
  bool usable() const { return confirmed() && !diverged_rank; }
};

Verdict Combine(std::span<const Answer> ranks);

// What a rank's last copy took.
struct CopyCost {
  absl::Duration reading;    // Of the live copy, while no update may run.
  absl::Duration in_commit;  // The part of that for which a commit waited.
  absl::Duration stalled;    // The part for which training stood still.
  absl::Duration cpu;
};

// The least number of steps between copies that keeps them under 0.5% of the
// time and under one core. A job on the host has `cores` to share with them.
uint64_t IntervalFor(const CopyCost& cost, absl::Duration step,
                     std::optional<int> cores);

}  // namespace gpumemd::resume

#endif  // GPUMEMD_CLIENT_WORKER_RESUME_ROUNDS_H_
