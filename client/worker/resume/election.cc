#include "client/worker/resume/election.h"

#include <atomic>
#include <utility>

#include "platform/status_macros.h"

namespace gpumemd {

Election::Election(Backend& backend, Communicator group)
    : backend_(backend), group_(std::move(group)) {}

absl::StatusOr<std::unique_ptr<Election>> Election::Create(Backend& backend,
                                                           Ranks ranks,
                                                           Stream stream) {
  ASSIGN_OR_RETURN(const uint64_t first_round, ranks.Draw());
  std::unique_ptr<Election> self(new Election(backend, *ranks.group()));
  const uint64_t ballot_bytes = ranks.size() * sizeof(uint64_t);
  const uint64_t bytes = ballot_bytes + sizeof(uint32_t);
  ASSIGN_OR_RETURN(self->memory_, backend.Allocate(bytes));
  RETURN_IF_ERROR(backend.Zero(self->memory_.get(), bytes, stream));
  ASSIGN_OR_RETURN(self->shared_, backend.AllocateShared(sizeof(uint32_t)));
  auto* alarm = reinterpret_cast<uint32_t*>(self->shared_.get());
  *alarm = 0;
  self->alarm_ = ExposeToPoison(self->group_.device(), alarm);
  self->tally_ = {
      .gate = reinterpret_cast<uint32_t*>(self->memory_.get() + ballot_bytes),
      .alarm = alarm,
      .ballots = reinterpret_cast<uint64_t*>(self->memory_.get()),
      .rank = static_cast<uint32_t>(ranks.rank()),
      .ranks = static_cast<uint32_t>(ranks.size()),
      .round = first_round};
  return self;
}

absl::Status Election::status() const {
  if (std::atomic_ref(*alarm_).load() == 0) return absl::OkStatus();
  return absl::UnavailableError(
      "the ranks did not all reach a commit: one has died, they make "
      "different calls, or a collective was aborted. No later step was "
      "applied; "
      "restart them all");
}

absl::Status Election::Synchronize(Stream stream) {
  RETURN_IF_ERROR(group_.Synchronize(stream));
  return status();
}

absl::Status Election::Decide(Control* control, uint64_t sequence,
                              Stream stream) {
  ++tally_.round;
  RETURN_IF_ERROR(backend_.kernels().Vote(tally_, stream));
  for (uint64_t* word : {&control->prepared, &control->decided}) {
    RETURN_IF_ERROR(group_.AllGather(tally_.ballots + tally_.rank,
                                     tally_.ballots, 1, DType::kInt64, stream));
    ++tally_.round;
    kernels::Tally tally = tally_;
    tally.count = true;
    tally.word = word;
    tally.value = sequence;
    RETURN_IF_ERROR(backend_.kernels().Vote(tally, stream));
  }
  return absl::OkStatus();
}

absl::Status Election::Store(uint64_t* word, uint64_t value,
                             Stream stream) const {
  kernels::Tally tally = tally_;
  tally.word = word;
  tally.value = value;
  return backend_.kernels().Vote(tally, stream);
}

absl::StatusOr<kernels::Gate> Election::GateAfterCollective(
    Stream stream) const {
  RETURN_IF_ERROR(Store(nullptr, 0, stream));
  return gate();
}

}  // namespace gpumemd
