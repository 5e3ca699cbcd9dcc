// Each check has two halves in one file: a function for the supervisor, and the
// task of its crew, which has the check's name.

#ifndef GPUMEMD_CLIENT_BENCH_SELFTEST_CHECKS_H_
#define GPUMEMD_CLIENT_BENCH_SELFTEST_CHECKS_H_

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "client/bench/selftest/crew.h"
#include "client/bench/selftest/plan.h"
#include "client/bench/selftest/report.h"

namespace gpumemd::selftest {

inline constexpr char kNode[] = "node";
inline constexpr char kPools[] = "pools";
inline constexpr char kCopies[] = "copies";
inline constexpr char kCollectives[] = "collectives";
inline constexpr char kJob[] = "job";
inline constexpr char kCleanup[] = "cleanup";

// Finds the daemon and the GPUs. Empty if no check can run. With 0 for `ranks`
// it chooses their number.
std::optional<Plan> PlanForNode(const Settings& settings, int ranks, bool host,
                                Report& report);
void CheckPools(const Plan& plan, Report& report);
void CheckCopies(const Plan& plan, Report& report);
void CheckCollectives(const Plan& plan, Report& report);
void CheckJob(const Plan& plan, Report& report);
// Deletes this self-test's pools, also after an interruption.
void CleanUp(const Plan& plan, Report& report);

struct DurablePool {
  std::string name;
  Device device;
};
// Whether the daemon has such a pool, on any device. It creates none.
bool PoolExists(Client& client, const std::string& name);
// What two of the checks leave if they are cut short. All other pools go with
// their processes.
std::vector<DurablePool> LeftByPools(const Plan& plan);
std::vector<DurablePool> LeftByJob(const Plan& plan);

std::unique_ptr<Task> MakeNodeTask();
std::unique_ptr<Task> MakePoolsTask();
std::unique_ptr<Task> MakeCopiesTask();
std::unique_ptr<Task> MakeCollectivesTask();
std::unique_ptr<Task> MakeJobTask();
std::unique_ptr<Task> MakeCleanupTask();

}  // namespace gpumemd::selftest

#endif  // GPUMEMD_CLIENT_BENCH_SELFTEST_CHECKS_H_
