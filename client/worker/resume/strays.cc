#include "client/worker/resume/strays.h"

#include <algorithm>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "client/worker/collectives/group.h"
#include "client/worker/resume/job_pool.h"
#include "platform/status_macros.h"
#include "platform/text.h"

namespace gpumemd {
namespace {

// -1 for a pool that merely has the job's label.
int RankOf(const ListedPool& pool) {
  const auto label = pool.labels.find("rank");
  int rank = 0;
  const bool of_a_run = label != pool.labels.end() &&
                        pool.labels.contains("ranks") &&
                        absl::SimpleAtoi(label->second, &rank) &&
                        pool.name == RankPoolName(pool.labels.at("job"), rank);
  return of_a_run ? rank : -1;
}

// Tells it from a pool of the same name on another node.
std::string Identity(const ListedPool& pool) {
  return absl::StrCat("<", RankOf(pool), " ", absl::ToUnixNanos(pool.created),
                      ">");
}

// Collective. Drops the pools whose identity any rank gives.
absl::Status Drop(std::vector<ListedPool>& pools, const Ranks& ranks,
                  const std::string& identities) {
  ASSIGN_OR_RETURN(const auto all, ranks.GatherBytes(identities));
  std::erase_if(pools, [&](const ListedPool& pool) {
    return std::ranges::any_of(
        all, [identity = Identity(pool)](const std::string& given) {
          return given.find(identity) != std::string::npos;
        });
  });
  return absl::OkStatus();
}

}  // namespace

Strays::Strays(Client client, const Ranks& ranks, std::vector<ListedPool> pools)
    : client_(std::move(client)), ranks_(&ranks), pools_(std::move(pools)) {}

absl::StatusOr<Strays> Strays::Find(Client client, const std::string& job,
                                    const Ranks& ranks) {
  absl::StatusOr<std::vector<ListedPool>> listed =
      ListPools(client, "job", job);
  RETURN_IF_ERROR(ranks.Agree(listed.status()));
  ASSIGN_OR_RETURN(std::vector<ListedPool> pools, std::move(listed));
  std::erase_if(pools, [](const ListedPool& pool) { return RankOf(pool) < 0; });
  const auto own = std::ranges::find(pools, ranks.rank(), RankOf);
  RETURN_IF_ERROR(Drop(pools, ranks, own != pools.end() ? Identity(*own) : ""));
  return Strays(std::move(client), ranks, std::move(pools));
}

bool Strays::IsBlank(const ListedPool& pool, Device device, Backend& backend,
                     Stream stream) {
  if (pool.empty) return true;
  if (pool.asleep) return false;  // To open it would wake it.
  absl::StatusOr<Pool> opened =
      client_.OpenPool(pool.name, device, {.read_only = true});
  if (!opened.ok()) return false;
  const absl::StatusOr<Control> control = ReadControl(*opened, backend, stream);
  return control.ok() &&
         (control->decided == 0 || control->attached_at == kFinishing);
}

absl::Status Strays::RequireBlank(Device device, Backend& backend,
                                  Stream stream) {
  std::string blank;
  for (const ListedPool& pool : pools_) {
    if (IsBlank(pool, device, backend, stream)) blank += Identity(pool);
  }
  std::vector<ListedPool> with_state = pools_;
  RETURN_IF_ERROR(Drop(with_state, *ranks_, blank));
  if (with_state.empty()) return ranks_->Agree(absl::OkStatus());
  const ListedPool& pool = *std::ranges::min_element(with_state, {}, RankOf);
  return ranks_->Agree(absl::DataLossError(absl::StrCat(
      "the node ", Quote(HostName()), " keeps the state of rank ", RankOf(pool),
      " in the pool ", Quote(pool.name), ", and that rank ",
      RankOf(pool) < ranks_->size()
          ? "now runs on another node; give each rank the node that it had"
          : "is no longer in the job; start as many ranks as before")));
}

absl::Status Strays::Delete() {
  // Every rank of a node tries, since each may be confined to its own GPU.
  for (const ListedPool& pool : std::exchange(pools_, {})) {
    DeletePool(client_, pool).IgnoreError();
  }
  return ranks_->Agree(absl::OkStatus());  // Their memory is free for all.
}

}  // namespace gpumemd
