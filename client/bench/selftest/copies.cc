// One process has a pool on each device, and copies from each to each.

#include <chrono>
#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/bench/selftest/checks.h"
#include "client/bench/selftest/data.h"
#include "platform/status_macros.h"
#include "platform/text.h"

namespace gpumemd::selftest {
namespace {

constexpr int kTimedCopies = 10;
// A stuck GPU would otherwise cost the time limit for each of its pairs.
constexpr int kMaxHangs = 2;

bench::Pattern ContentsOn(Device device) { return Noise(device.ordinal() + 1); }

// A copy does not show this, since the driver can stage it through the host.
absl::Status RequireAccess(Device peer, const Tensor& tensor, Device owner) {
  ASSIGN_OR_RETURN(const bool granted,
                   bench::MayReadAndWrite(peer, tensor.data()));
  if (granted) return absl::OkStatus();
  return absl::PermissionDeniedError(absl::StrFormat(
      "%s is a peer of %s, but its kernels have no access to the pool there; "
      "see standard error for the driver's refusal",
      peer.ToString(), owner.ToString()));
}

class CopiesTask final : public Task {
 public:
  // Null if the devices are not peers.
  absl::StatusOr<Json> Answer(Member& member, const Json& request) override {
    ASSIGN_OR_RETURN(const Device from,
                     Device::Parse(request.at("from").get<std::string>()));
    ASSIGN_OR_RETURN(const Device to,
                     Device::Parse(request.at("to").get<std::string>()));
    ASSIGN_OR_RETURN(const Tensor source, TensorOn(from, "source", member));
    ASSIGN_OR_RETURN(const Tensor target, TensorOn(to, "target", member));
    if (from != to) {
      ASSIGN_OR_RETURN(const bool peers, bench::CanAccessPeer(from, to));
      if (!peers) return Json();
      RETURN_IF_ERROR(RequireAccess(from, target, to));
    }
    RETURN_IF_ERROR(WordsOf(source).Fill(ContentsOn(from)));
    RETURN_IF_ERROR(WordsOf(target).Fill([](uint64_t) { return 0; }));

    const auto copy = [&] {
      return bench::Copy(from, target.data(), source.data(), source.bytes());
    };
    RETURN_IF_ERROR(copy());  // The first may set the path up.
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < kTimedCopies; ++i) RETURN_IF_ERROR(copy());
    const std::chrono::duration<double, std::nano> took =
        std::chrono::steady_clock::now() - start;
    RETURN_IF_ERROR(Expect(target, ContentsOn(from), "the copy"));
    return Json(static_cast<double>(source.bytes()) * kTimedCopies /
                took.count());
  }

 private:
  absl::StatusOr<Tensor> TensorOn(Device device, const char* name,
                                  Member& member) {
    auto pool = pools_.find(device.ordinal());
    if (pool == pools_.end()) {
      ASSIGN_OR_RETURN(Pool opened, member.client.OpenPool(
                                        absl::StrCat(member.settings.prefix,
                                                     "copies-", RandomToken()),
                                        device, {.room_ahead = 0}));
      pool = pools_.emplace(device.ordinal(), std::move(opened)).first;
    }
    return pool->second.GetOrCreateTensor(
        WordsSpec(name, member.settings.bytes));
  }

  std::map<int, Pool> pools_;  // By ordinal.
};

void CheckPair(Crew& crew, Device from, Device to, Report& report) {
  const Check check = {kCopies, from.ToString() + " to " + to.ToString()};
  if (crew.hangs() >= kMaxHangs) {
    return report.Skip(check, "earlier copies hung");
  }
  const absl::StatusOr<Json> rate =
      crew.Ask({{"from", from.ToString()}, {"to", to.ToString()}});
  if (!rate.ok()) return report.Fail(check, rate.status());
  if (rate->is_null()) {
    return report.Skip(
        check, "these GPUs have no peer access; see `nvidia-smi topo -p2p r`");
  }
  report.Pass(check, absl::StrFormat("%.1f GB/s", rate->get<double>()),
              {{"bandwidth", *rate}});
}

}  // namespace

std::unique_ptr<Task> MakeCopiesTask() {
  return std::make_unique<CopiesTask>();
}

void CheckCopies(const Plan& plan, Report& report) {
  Crew crew(kCopies, plan.settings, {Device::Host()});
  for (const Device from : plan.devices) {
    for (const Device to : plan.devices) CheckPair(crew, from, to, report);
  }
  if (plan.devices.size() == 1) {
    report.Skip({kCopies, "between GPUs"}, "it needs two GPUs");
  }
}

}  // namespace gpumemd::selftest
