#ifndef GPUMEMD_CLIENT_BENCH_SELFTEST_CREW_H_
#define GPUMEMD_CLIENT_BENCH_SELFTEST_CREW_H_

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/bench/processes.h"
#include "client/bench/selftest/plan.h"
#include "gpumemd/client.h"
#include "gpumemd/communicator.h"

namespace gpumemd::selftest {

// The command line of a crew member is this and the name of its task.
inline constexpr char kMemberFlag[] = "--selftest-member";

// One process of a crew, as it knows itself.
struct Member {
  // The crew's group, on this member's device. Collective.
  absl::StatusOr<Communicator> Join() const;

  Settings settings;
  Client client;
  Device device;
  int rank = 0;
  int size = 1;
  std::string group_name;
};

// What a member does with requests. It lives until its process is killed.
class Task {
 public:
  virtual ~Task() = default;
  virtual absl::StatusOr<Json> Answer(Member& member, const Json& request) = 0;
};

// A member's life: it answers requests for as long as they come.
void Serve(Task& task);

// Processes with the same task. They start with the first request, and are
// killed with this object.
class Crew {
 public:
  using Answers = std::vector<absl::StatusOr<Json>>;

  // A member for each device.
  Crew(std::string task, Settings settings, std::vector<Device> devices);
  // The plan's ranks.
  Crew(std::string task, const Plan& plan);

  // For members that work alone: each one's answer, or its failure, which
  // includes its death and its silence. A member's failure lasts until Kill.
  Answers AskEach(const Json& request);
  // For members that work together: all answers, or the failure that best
  // explains the others. After a failure they are killed.
  absl::StatusOr<std::vector<Json>> AskAll(const Json& request);
  // The same, for a crew of one.
  absl::StatusOr<Json> Ask(const Json& request);

  // With SIGKILL. The next request starts new processes.
  void Kill();

  // How many requests to AskAll failed only after a long wait.
  int hangs() const { return hangs_; }

 private:
  void Start();
  void Exchange(const Json& request, bool together);
  absl::StatusOr<Json> Receive(int rank);
  absl::Status Explain() const;

  std::string task_;
  Settings settings_;
  std::vector<Device> devices_;
  Sharing sharing_ = Sharing::kNone;
  std::string group_name_;
  bench::Processes processes_;
  Answers answers_;  // The latest. Empty while no process runs.
  int hangs_ = 0;
};

}  // namespace gpumemd::selftest

#endif  // GPUMEMD_CLIENT_BENCH_SELFTEST_CREW_H_
