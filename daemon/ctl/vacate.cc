// vacate: clears GPUs of the pools that nobody holds, as between two jobs.
#include <algorithm>
#include <map>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "daemon/ctl/commands.h"
#include "daemon/ctl/display.h"
#include "daemon/ctl/lookup.h"
#include "platform/errors.h"
#include "platform/local_device.h"
#include "platform/text.h"

namespace gpumemd {
namespace {

enum class Fate : uint8_t { kMoved, kHeld, kStuck, kGone, kInterrupted };

struct Outcome {
  v1::Pool pool;
  Fate fate = Fate::kHeld;
  std::string cause = {};
};

using Outcomes = std::map<std::string, std::vector<Outcome>>;  // By GPU.

bool DaemonLeft(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsCancelled(status);
}

void Move(const AdminClient& client, Outcome& outcome) {
  if (!outcome.pool.holders().empty()) return;
  v1::SleepPoolRequest request;
  request.set_name(outcome.pool.name());
  // No time to consent, so a process that has opened it since is left alone.
  request.mutable_timeout()->set_nanos(1);
  const auto slept =
      client.Call<v1::SleepPoolResponse>(request, absl::InfiniteDuration());
  if (slept.ok()) {
    outcome = {slept->pool(), Fate::kMoved};
  } else if (absl::IsNotFound(slept.status()) ||
             absl::IsAborted(slept.status())) {
    outcome.fate = Fate::kGone;
  } else if (DaemonLeft(slept.status())) {
    outcome.fate = Fate::kInterrupted;
  } else if (!absl::IsDeadlineExceeded(slept.status())) {
    outcome.fate = Fate::kStuck;
    outcome.cause = MessageOf(slept.status());
  }
}

// The awake pools of each GPU that `wanted` names, or of all.
absl::StatusOr<Outcomes> PoolsByGpu(const AdminClient& client,
                                    const std::vector<std::string>& wanted) {
  Outcomes gpus;
  for (const std::string& text : wanted) {
    ASSIGN_OR_RETURN(const v1::Device device, FindDevice(client, text));
    if (IdOf(device.name()) == kHostDevice) {
      return absl::InvalidArgumentError(
          "pools move to the host, not off it; name a GPU, or none for all");
    }
    gpus.try_emplace(IdOf(device.name()));
  }
  ASSIGN_OR_RETURN(const auto list, ListPools(client, ""));
  for (const v1::Pool& pool : list.pools()) {
    if (pool.state() == v1::POOL_STATE_AWAKE && pool.device() != kHostDevice &&
        (wanted.empty() || gpus.contains(pool.device()))) {
      gpus[pool.device()].push_back({pool});
    }
  }
  return gpus;
}

// Adds to `all` what became of each pool; if the daemon leaves, only those that
// moved.
absl::Status MoveAll(const Arguments& arguments, Outcomes& all) {
  ASSIGN_OR_RETURN(const AdminClient client,
                   AdminClient::Connect(arguments.directory));
  ASSIGN_OR_RETURN(auto gpus, PoolsByGpu(client, arguments.devices));
  {
    // Each GPU has a link of its own to the host.
    std::vector<std::jthread> movers;
    movers.reserve(gpus.size());
    for (auto& gpu : gpus) {
      movers.emplace_back([&client, &outcomes = gpu.second] {
        for (Outcome& outcome : outcomes) Move(client, outcome);
      });
    }
  }
  bool interrupted = false;
  for (const auto& [gpu, outcomes] : gpus) {
    interrupted |=
        std::ranges::count(outcomes, Fate::kInterrupted, &Outcome::fate) != 0;
  }
  for (const auto& [gpu, outcomes] : gpus) {
    for (const Outcome& outcome : outcomes) {
      if (!interrupted || outcome.fate == Fate::kMoved)
        all[gpu].push_back(outcome);
    }
  }
  return interrupted ? absl::UnavailableError("the daemon has left")
                     : absl::OkStatus();
}

}  // namespace

absl::Status Vacate(const Arguments& arguments) {
  RETURN_IF_ERROR(AdminClient::Connect(arguments.directory).status());
  Outcomes gpus;
  absl::Status status = MoveAll(arguments, gpus);
  // A daemon that restarts abandons its copies.
  const absl::Time deadline = absl::Now() + absl::Seconds(30);
  while (DaemonLeft(status) && absl::Now() < deadline) {
    absl::SleepFor(absl::Milliseconds(100));
    status = MoveAll(arguments, gpus);
  }
  RETURN_IF_ERROR(status);

  const std::map<Fate, std::string> words = {
      {Fate::kMoved, "moved"}, {Fate::kHeld, "held"}, {Fate::kStuck, "stuck"}};
  std::map<Fate, std::vector<v1::Pool>> pools;
  std::string text;
  std::string causes;
  for (const auto& [gpu, outcomes] : gpus) {
    for (const auto& [pool, fate, cause] : outcomes) {
      if (fate == Fate::kGone) continue;
      pools[fate].push_back(pool);
      const std::string name = Printable(pool.name());
      absl::StrAppendFormat(&text, "%s %s (%s of %s)\n", words.at(fate), name,
                            FormatBytes(pool.size_bytes()), gpu);
      if (fate == Fate::kStuck)
        absl::StrAppend(&causes, "\n  ", name, ": ", cause);
    }
  }
  if (arguments.json) {
    absl::PrintF("{\"moved\":%s,\"held\":%s,\"stuck\":%s}\n",
                 JsonArray(pools[Fate::kMoved]), JsonArray(pools[Fate::kHeld]),
                 JsonArray(pools[Fate::kStuck]));
  } else {
    absl::PrintF("%s", text.empty() ? "no pool is on those GPUs\n" : text);
  }
  if (causes.empty()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "idle pools stay on their GPUs; make room for them, or delete them:" +
      causes);
}

}  // namespace gpumemd
