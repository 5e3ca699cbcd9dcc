#ifndef GPUMEMD_PLATFORM_PROCESS_H_
#define GPUMEMD_PLATFORM_PROCESS_H_

#include <sys/types.h>

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "platform/unique_fd.h"

namespace gpumemd {

// A pidfd names one process for good, and becomes readable when it has ended.
absl::StatusOr<UniqueFd> OpenPidfd(pid_t pid);

// The process's id here: 0 if it lies in a pid namespace that we cannot see,
// -1 if it has been reaped. INVALID_ARGUMENT if `pidfd` is no pidfd.
absl::StatusOr<pid_t> PidOf(int pidfd);

bool HasEnded(int pidfd);

// Whether the process was killed, has crashed or is exiting. Freeing its GPU
// memory can take it 100 ms and more.
bool IsDying(pid_t pid);

// Whether the process has not called exec since it was forked.
bool IsPlainFork(pid_t pid);

// From Linux 6.17, starting a thread can grow the process's futex table, and
// the kernel then holds the address space for tens of milliseconds: through the
// process's end too, and with it the GPU. This gives the table its final size.
void EndAddressSpaceWithProcess();

// Raises this process's limit on descriptors as far as allowed; returns it.
uint64_t RaiseDescriptorLimit();

struct SpawnOptions {
  std::string program;
  std::vector<std::string> arguments;  // From argv[0].
  // Added to this process's environment.
  std::map<std::string, std::string> environment;
  // The child's descriptor, and ours that it gets there. Besides these it
  // has only our standard output and error.
  std::map<int, int> descriptors;
  // Whether it leaves our session, so that a terminal's signals miss it.
  bool detach = false;
};

// A process that we started. It is killed and reaped with this object, unless
// abandoned.
class Child {
 public:
  static absl::StatusOr<Child> Spawn(const SpawnOptions& options);

  Child(Child&&) = default;
  Child& operator=(Child&&) = delete;
  ~Child();

  pid_t pid() const { return pid_; }
  int pidfd() const { return pidfd_.get(); }
  void Signal(int signal) const;
  // Its exit code, or 128 plus its fatal signal; else DEADLINE_EXCEEDED.
  absl::StatusOr<int> Wait(absl::Duration timeout);
  // Lets it run on after this object, and this process, are gone.
  void Abandon() { pidfd_.Reset(); }

 private:
  Child(pid_t pid, UniqueFd pidfd) : pid_(pid), pidfd_(std::move(pidfd)) {}

  pid_t pid_;
  UniqueFd pidfd_;
  int exit_code_ = -1;
};

}  // namespace gpumemd

#endif  // GPUMEMD_PLATFORM_PROCESS_H_
