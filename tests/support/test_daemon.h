#ifndef GPUMEMD_TESTS_SUPPORT_TEST_DAEMON_H_
#define GPUMEMD_TESTS_SUPPORT_TEST_DAEMON_H_

#include <sys/types.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "platform/process.h"

namespace google::protobuf {
class Message;
}  // namespace google::protobuf

namespace gpumemd {

// The real daemon, from beside the running program, in a directory of its own.
// All of it is gone with this object. Aborts if it cannot be started.
class TestDaemon {
 public:
  struct Options {
    // TOML.
    std::string config;
    std::map<std::string, std::string> environment;
    // A command, by its path, that runs the daemon in its own process.
    std::vector<std::string> prefix;
  };

  TestDaemon() : TestDaemon(Options()) {}
  explicit TestDaemon(Options options);
  TestDaemon(const TestDaemon&) = delete;
  ~TestDaemon();

  // For ClientOptions::directory.
  const std::string& directory() const { return directory_; }
  pid_t pid() const { return daemon_->pid(); }
  std::string log() const;

  // Calls the method of AdminService that takes `request`.
  absl::Status Admin(const google::protobuf::Message& request,
                     google::protobuf::Message& response) const;

  // Sends SIGKILL, and waits until it has died. The keeper lives on.
  void Kill() { daemon_.reset(); }
  // Returns once a new daemon serves. It takes over from one that runs.
  // DEADLINE_EXCEEDED if it has not in time; it is then killed.
  absl::Status Start(absl::Duration timeout = absl::Minutes(2));

 private:
  const Options options_;
  const pid_t owner_;
  std::string directory_;
  std::optional<Child> daemon_;
};

}  // namespace gpumemd

#endif  // GPUMEMD_TESTS_SUPPORT_TEST_DAEMON_H_
