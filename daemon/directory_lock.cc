#include "daemon/directory_lock.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <filesystem>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "gpumemd/v1/control.pb.h"
#include "platform/directory.h"
#include "platform/errors.h"
#include "platform/process.h"
#include "platform/text.h"
#include "proto/packets.h"

namespace gpumemd {
namespace {

constexpr absl::Duration kPatience = absl::Minutes(2);

absl::Status AskToLeave(const std::string& directory) {
  ASSIGN_OR_RETURN(const UniqueFd socket,
                   ConnectTo(directory + kControlSocket, SOCK_SEQPACKET));
  v1::ControlRequest request;
  request.mutable_handover();
  RETURN_IF_ERROR(SendMessage(socket.get(), request));
  ASSIGN_OR_RETURN(const Received<v1::ControlReply> reply,
                   ReceiveMessage<v1::ControlReply>(socket.get(), kPatience));
  return StatusOf(reply.message);
}

}  // namespace

absl::Status PrepareDirectory(const std::string& directory) {
  std::error_code error;
  std::filesystem::create_directories(directory, error);
  struct stat found{};
  if (error) errno = error.value();
  if (error || stat(directory.c_str(), &found) != 0) {
    return WithContext(ErrnoError("create " + Quote(directory)),
                       "choose another directory with --dir or GPUMEMD_DIR");
  }
  if (found.st_uid != geteuid() && found.st_uid != 0) {
    return absl::PermissionDeniedError(absl::StrFormat(
        "%s belongs to user %d; choose another directory with --dir or "
        "GPUMEMD_DIR",
        Quote(directory), found.st_uid));
  }
  return absl::OkStatus();
}

absl::StatusOr<UniqueFd> LockDirectory(const std::string& directory,
                                       bool take_over) {
  RETURN_IF_ERROR(PrepareDirectory(directory));
  const std::string path = directory + kLockFile;
  UniqueFd file(
      open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600));
  if (!file.valid()) return ErrnoError("open " + Quote(path));
  const absl::Time deadline = absl::Now() + kPatience;
  bool asked = false;
  // A record lock, since no child inherits one and it names its holder.
  for (;; absl::SleepFor(absl::Milliseconds(2))) {
    flock lock{.l_type = F_WRLCK, .l_whence = SEEK_SET};
    if (fcntl(file.get(), F_SETLK, &lock) == 0) return file;
    if (fcntl(file.get(), F_GETLK, &lock) != 0) {
      return ErrnoError("lock " + Quote(path));
    }
    if (lock.l_type == F_UNLCK) continue;
    const bool leaving = take_over || IsDying(lock.l_pid) ||
                         (lock.l_pid > 0 && !OpenPidfd(lock.l_pid).ok());
    if (!leaving || absl::Now() > deadline) {
      return absl::AlreadyExistsError(absl::StrFormat(
          "another gpumemd (process %d) serves %s; use that one, replace it "
          "with --takeover, or choose another --dir",
          lock.l_pid, Quote(directory)));
    }
    if (take_over && !asked) {
      // It may still be starting, or be stopping already.
      const absl::Status answer = AskToLeave(directory);
      if (!absl::IsUnavailable(answer) && !absl::IsNotFound(answer)) {
        RETURN_IF_ERROR(answer);
        asked = true;
      }
    }
  }
}

}  // namespace gpumemd
