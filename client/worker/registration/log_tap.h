#ifndef GPUMEMD_CLIENT_WORKER_REGISTRATION_LOG_TAP_H_
#define GPUMEMD_CLIENT_WORKER_REGISTRATION_LOG_TAP_H_

#include <unistd.h>

#include <mutex>
#include <set>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "client/worker/registration/path_tracker.h"
#include "platform/unique_fd.h"

namespace gpumemd {

// What the user has asked NCCL to log, by its environment variables.
class LogWishes {
 public:
  static LogWishes FromEnvironment();

  // NCCL_DEBUG and NCCL_DEBUG_SUBSYS for the user's lines and ours together.
  std::string level() const { return level_; }
  std::string subsystems() const { return subsystems_; }
  // The user's file, or empty for standard output.
  const std::string& path() const { return path_; }
  // Whether the user would have got the line without us.
  bool Wants(std::string_view line);

 private:
  std::string level_ = "INFO";
  std::string subsystems_;
  std::string path_;
  bool warnings_ = false;
  bool information_ = false;
  bool information_after_warning_ = false;
  // Those of our subsystems that are not the user's.
  std::set<std::string> added_;
};

// NCCL has no call that says how it moved a buffer, and one log. So this turns
// the log into a pipe, reads it on a thread, and passes on the user's lines.
// There is one, which is never destroyed. Thread-safe.
class LogTap {
 public:
  // The first call takes the log over, unless GPUMEMD_WATCH_NCCL is 0.
  static LogTap& Get();

  void Add(const PathTracker::Range& range);
  void Remove(const PathTracker::Range& range);
  // As the tracker's, with all that NCCL has logged so far.
  void Describe(const PathTracker::Range& range, BufferReport& report);

 private:
  LogTap() = default;

  absl::Status Start();
  void Follow();
  // These need `mutex_`.
  void Drain();
  void Take(std::string_view line, std::string& for_user);

  const pid_t owner_ = getpid();
  std::mutex mutex_;
  // Why the log is not being read, if it is not.
  absl::Status status_;
  LogWishes wishes_;
  UniqueFd pipe_;
  UniqueFd users_file_;
  std::string unfinished_line_;
  PathTracker tracker_;
};

}  // namespace gpumemd

#endif  // GPUMEMD_CLIENT_WORKER_REGISTRATION_LOG_TAP_H_
