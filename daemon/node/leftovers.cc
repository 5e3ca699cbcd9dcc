#include "daemon/node/leftovers.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <system_error>
#include <thread>

#include "daemon/log.h"

namespace gpumemd {
namespace {

// Nobody waits for the host's pages, which take a second for every few
// gigabytes.
void Close(UniqueFd memory) {
  constexpr int64_t kManyBlocks = (int64_t{256} << 20) / 512;
  struct stat file{};
  if (fstat(memory.get(), &file) != 0 || file.st_blocks < kManyBlocks) return;
  try {
    std::thread([slow = std::move(memory)] {}).detach();
  } catch (const std::system_error& error) {
    Log(LogLevel::kWarning, "NO_THREAD", "", error.what());
  }
}

bool IsAbandoned(const UniqueFd& probe) {
  return flock(probe.get(), LOCK_EX | LOCK_NB) == 0;
}

}  // namespace

// Clients' descriptors and mappings all share one open file with ours, and a
// lock on that lasts until the last of them is gone.
void Leftovers::Release(std::shared_ptr<const Held> memory,
                        const std::string& tenant) {
  const int shared = memory->descriptor.get();
  UniqueFd probe(open(("/proc/self/fd/" + std::to_string(shared)).c_str(),
                      O_RDONLY | O_CLOEXEC));
  struct stat file{};
  if (fstat(probe.get(), &file) != 0) return;
  flock(shared, LOCK_SH | LOCK_NB);
  memory.reset();
  if (IsAbandoned(probe)) return Close(std::move(probe));
  leftovers_.push_back(
      {std::move(probe), std::make_unique<Ledger::Reservation>(
                             ledger_, tenant, kHostDevice, file.st_size, 1)});
}

bool Leftovers::Sweep() {
  return leftovers_.remove_if([](Leftover& leftover) {
    if (!IsAbandoned(leftover.probe)) return false;
    Close(std::move(leftover.probe));
    return true;
  }) > 0;
}

}  // namespace gpumemd
