#ifndef GPUMEMD_CLIENT_BENCH_PROCESSES_H_
#define GPUMEMD_CLIENT_BENCH_PROCESSES_H_

#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "platform/process.h"
#include "platform/unique_fd.h"

namespace gpumemd::bench {

// Where a process that Processes started has its packet socket to the parent.
inline constexpr int kChannelToParent = 3;

// From now on, a signal that would end this program ends its waits instead, so
// that it can clean up.
void CatchInterrupts();
// The first such signal, or 0.
int Interruption();
// From now on, such signals end no wait, and no process that starts.
void FinishDespiteInterrupts();
// Whether waits end at once.
bool IsCancelled();

// For a process that Processes started: it is killed when its parent ends.
void EndWithParent();

// The processes that Processes::Kill could not end, and that still exist.
std::vector<pid_t> Survivors();

// Copies of this program, numbered from 0. A terminal's signals miss them, and
// they are killed with this object.
class Processes {
 public:
  Processes() = default;
  Processes(const Processes&) = delete;
  Processes& operator=(const Processes&) = delete;
  ~Processes() { Kill(); }

  // `output` becomes its standard output.
  absl::Status Add(std::vector<std::string> arguments, int output,
                   std::map<std::string, std::string> environment = {});

  int channel(int index) const { return channels_[index].get(); }
  // One of `indices` that has sent a packet, or has closed its channel by
  // ending. Otherwise DEADLINE_EXCEEDED, or CANCELLED after an interruption.
  absl::StatusOr<int> AwaitAny(const std::set<int>& indices,
                               absl::Time deadline) const;
  // As Child::Wait, for one that has closed its channel.
  absl::StatusOr<int> ExitCode(int index);

  // Sends SIGKILL to all at once, waits for them, and forgets them.
  void Kill();

 private:
  std::vector<Child> children_;
  std::vector<UniqueFd> channels_;
};

}  // namespace gpumemd::bench

#endif  // GPUMEMD_CLIENT_BENCH_PROCESSES_H_
