#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/bench/selftest/checks.h"
#include "platform/errors.h"
#include "platform/status_macros.h"
#include "platform/text.h"

namespace gpumemd::selftest {
namespace {

// Not the user's limit, since someone who has pressed Ctrl-C waits for this.
constexpr absl::Duration kTimeout = absl::Seconds(20);

absl::Status Delete(Client& client, const std::string& name,
                    const std::string& device_name) {
  if (!PoolExists(client, name)) return absl::OkStatus();
  ASSIGN_OR_RETURN(const Device device, Device::Parse(device_name));
  ASSIGN_OR_RETURN(Pool pool, client.OpenPool(name, device));
  return pool.Delete();
}

// The request has each pool's device under its name.
class CleanupTask final : public Task {
 public:
  absl::StatusOr<Json> Answer(Member& member, const Json& request) override {
    absl::Status status;
    for (const auto& [name, device] : request.items()) {
      status.Update(WithContext(Delete(member.client, name, device),
                                "cannot delete " + Quote(name)));
    }
    RETURN_IF_ERROR(status);
    return Json();
  }
};

}  // namespace

bool PoolExists(Client& client, const std::string& name) {
  // Asking on the host finds a pool on any device, and spares starting CUDA.
  return !absl::IsNotFound(
      client.OpenPool(name, Device::Host(), {.read_only = true}).status());
}

std::unique_ptr<Task> MakeCleanupTask() {
  return std::make_unique<CleanupTask>();
}

void CleanUp(const Plan& plan, Report& report) {
  bench::FinishDespiteInterrupts();
  Json request;
  for (const auto& pools : {LeftByPools(plan), LeftByJob(plan)}) {
    for (const auto& [name, device] : pools) request[name] = device.ToString();
  }
  Settings settings = plan.settings;
  settings.timeout = kTimeout;
  const absl::Status status =
      Crew(kCleanup, settings, {Device::Host()}).Ask(request).status();
  const Check check = {kCleanup, "pools and processes"};
  if (const std::vector<pid_t> pids = bench::Survivors(); !pids.empty()) {
    report.Fail(check,
                absl::InternalError(absl::StrCat(
                    "SIGKILL has not ended process ", absl::StrJoin(pids, ", "),
                    "; look for the driver's errors in dmesg")));
  } else if (!status.ok()) {
    report.Fail(check, absl::InternalError(absl::StrCat(
                           status.message(), " (any pools called ",
                           settings.prefix, "* expire after ",
                           absl::FormatDuration(plan.settings.Ttl()), ")")));
  } else {
    report.Pass(check, "none is left");
  }
}

}  // namespace gpumemd::selftest
