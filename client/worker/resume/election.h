#ifndef GPUMEMD_CLIENT_WORKER_RESUME_ELECTION_H_
#define GPUMEMD_CLIENT_WORKER_RESUME_ELECTION_H_

#include <cstdint>
#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/worker/backend/backend.h"
#include "client/worker/collectives/poison.h"
#include "client/worker/resume/layout.h"
#include "client/worker/resume/ranks.h"
#include "gpumemd/communicator.h"

namespace gpumemd {

// The votes by which several ranks decide a commit, all on the stream. One that
// fails closes the gate, behind which every write to the pool must stand. So
// does Poison, at the next launch of this class.
class Election {
 public:
  // Collective. `backend` must outlive it.
  static absl::StatusOr<std::unique_ptr<Election>> Create(Backend& backend,
                                                          Ranks ranks,
                                                          Stream stream);

  kernels::Gate gate() const { return tally_.gate; }
  // UNAVAILABLE once a vote has failed or must. Does not wait for queued ones.
  absl::Status status() const;
  // Waits for the stream first.
  absl::Status Synchronize(Stream stream);

  // Sets `prepared` if every rank has got this far with a group that is whole,
  // and then `decided` if every rank has set that.
  absl::Status Decide(Control* control, uint64_t sequence, Stream stream);
  // Unless the gate is closed.
  absl::Status Store(uint64_t* word, uint64_t value, Stream stream) const;
  // The gate, for launches that follow a collective on `stream`: by then it is
  // closed if Poison came before that had ended.
  absl::StatusOr<kernels::Gate> GateAfterCollective(Stream stream) const;

 private:
  Election(Backend& backend, Communicator group);

  Backend& backend_;
  Communicator group_;
  Scratch memory_;
  Scratch shared_;
  PoisonTarget alarm_;  // In `shared_`.
  kernels::Tally tally_ = {};
};

}  // namespace gpumemd

#endif  // GPUMEMD_CLIENT_WORKER_RESUME_ELECTION_H_
