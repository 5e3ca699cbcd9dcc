#include "client/memory/fork_guard.h"

#include <dirent.h>
#include <fcntl.h>
#include <linux/kcmp.h>
#include <pthread.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <map>
#include <string>
#include <string_view>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "platform/directory.h"
#include "platform/files.h"
#include "platform/process.h"

namespace gpumemd {
namespace {

std::atomic<uint64_t> fork_generation = 0;
std::atomic<bool> exiting = false;
// By inode, since gRPC closes its socket when it likes. 0 is a free slot.
std::array<std::atomic<ino_t>, 1024> excluded_sockets;
const std::string* driver_prefix = nullptr;

// The inode in "socket:[123]", or 0.
ino_t SocketInode(std::string_view target) {
  constexpr std::string_view kPrefix = "socket:[";
  if (!target.starts_with(kPrefix)) return 0;
  return std::strtoull(target.data() + kPrefix.size(), nullptr, 10);
}

bool MustDrop(std::string_view target) {
  if (target.starts_with(*driver_prefix) ||
      target.starts_with("/memfd:gpumemd ")) {
    return true;
  }
  const ino_t inode = SocketInode(target);
  return inode != 0 && std::ranges::any_of(excluded_sockets, [&](auto& slot) {
           return slot.load(std::memory_order_relaxed) == inode;
         });
}

// Takes no lock and allocates nothing: other threads may have held those.
void AfterForkInChild() {
  ++fork_generation;
  const UniqueFd null(open("/dev/null", O_RDWR | O_CLOEXEC));
  const UniqueFd list(open("/proc/self/fd", O_DIRECTORY | O_CLOEXEC));
  alignas(dirent64) std::array<char, 4096> entries;
  std::array<char, 512> target;
  ssize_t size = 0;
  while ((size = getdents64(list.get(), entries.data(), entries.size())) > 0) {
    for (ssize_t at = 0; at < size;) {
      const auto* entry = reinterpret_cast<dirent64*>(entries.data() + at);
      at += entry->d_reclen;
      const ssize_t length =
          readlinkat(list.get(), entry->d_name, target.data(), target.size());
      // Replaced, not closed, so that its owner cannot close another's later.
      if (length > 0 && MustDrop(std::string_view(target.data(), length))) {
        dup3(null.get(), std::atoi(entry->d_name), O_CLOEXEC);
      }
    }
  }
}

__attribute__((constructor)) void InstallForkHandler() {
  EndAddressSpaceWithProcess();
  driver_prefix = new std::string(DriverFilePrefix());
  pthread_atfork(nullptr, nullptr, AfterForkInChild);
}

// The driver's files that a process has open, by descriptor.
std::map<int, std::string> DriverFilesOf(pid_t pid) {
  const std::string list = absl::StrFormat("/proc/%d/fd/", pid);
  std::map<int, std::string> files;
  for (const std::string& name : ListDirectory(list)) {
    std::string target = ReadLink(list + name);
    if (target.starts_with(*driver_prefix)) {
      files[std::atoi(name.c_str())] = std::move(target);
    }
  }
  return files;
}

void AppendChildren(pid_t pid, std::vector<pid_t>& children) {
  const std::string tasks = absl::StrFormat("/proc/%d/task/", pid);
  for (const std::string& task : ListDirectory(tasks)) {
    const std::string text = ReadFile(tasks + task + "/children").value_or("");
    for (const absl::string_view word : absl::StrSplit(text, ' ')) {
      pid_t child = 0;
      if (absl::SimpleAtoi(word, &child)) children.push_back(child);
    }
  }
}

bool SharesAny(pid_t pid, const std::map<int, std::string>& ours) {
  return std::ranges::any_of(DriverFilesOf(pid), [&](const auto& theirs) {
    const auto& [fd, target] = theirs;
    const auto own = ours.find(fd);
    if (own == ours.end() || own->second != target) return false;
    const int64_t order = syscall(SYS_kcmp, getpid(), pid, KCMP_FILE, fd, fd);
    // Containers forbid kcmp. One that ran exec has opened the driver itself.
    return order < 0 ? IsPlainFork(pid) : order == 0;
  });
}

}  // namespace

uint64_t ForkGeneration() {
  return fork_generation.load(std::memory_order_relaxed);
}

bool IsExiting() {
  // Registered at first use, so that it runs before the destructors of gRPC,
  // of CUDA and of any static object that was there first.
  static const bool registered = std::atexit([] { exiting = true; }) == 0;
  return registered && exiting;
}

ForkExclusion::ForkExclusion(int socket) {
  struct stat file{};
  if (fstat(socket, &file) != 0) return;
  for (size_t slot = 0; slot < excluded_sockets.size(); ++slot) {
    ino_t free = 0;
    if (excluded_sockets[slot].compare_exchange_strong(free, file.st_ino)) {
      slot_ = static_cast<int>(slot);
      return;
    }
  }
}

ForkExclusion::~ForkExclusion() {
  if (slot_ >= 0) excluded_sockets[slot_] = 0;
}

std::vector<UniqueFd> FindHeirs() {
  std::vector<UniqueFd> heirs;
  siginfo_t ignored{};
  if (waitid(P_ALL, 0, &ignored, WEXITED | WNOHANG | WNOWAIT | __WALL) != 0 &&
      errno == ECHILD) {
    return heirs;
  }
  const std::map<int, std::string> ours = DriverFilesOf(getpid());
  std::vector<pid_t> descendants;
  AppendChildren(getpid(), descendants);
  for (size_t i = 0; i < descendants.size(); ++i) {
    const pid_t pid = descendants[i];
    AppendChildren(pid, descendants);
    absl::StatusOr<UniqueFd> pidfd = OpenPidfd(pid);
    if (pidfd.ok() && SharesAny(pid, ours)) heirs.push_back(*std::move(pidfd));
  }
  return heirs;
}

}  // namespace gpumemd
