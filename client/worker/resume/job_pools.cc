#include "client/worker/resume/job_pools.h"

#include <algorithm>
#include <mutex>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/memory/custody.h"
#include "client/memory/listing.h"
#include "client/worker/checkpoint/journal.h"
#include "client/worker/resume/fallback.h"
#include "client/worker/resume/v1/job.h"
#include "client/worker/resume/v1/stored.h"
#include "platform/errors.h"
#include "platform/status_macros.h"
#include "platform/text.h"
#include "proto/job_status.h"
#include "proto/limits.h"

namespace gpumemd::resume {
namespace {

// A job asks for its memory in large batches, so more would only be wasted.
constexpr uint64_t kRoomAheadBytes = 16 << 20;

bool IsEmpty(Pool& pool) {
  const absl::StatusOr<std::vector<Tensor>> tensors = pool.ListTensors();
  return tensors.ok() && tensors->empty();
}

using Labels = std::map<std::string, std::string>;

std::string LabelOf(const Labels& labels, const char* key) {
  const auto found = labels.find(key);
  return found == labels.end() ? "" : found->second;
}

// A live pool may have been made by hand instead, to share it, say.
bool IsMadeByRun(const Labels& labels) {
  return labels.contains(kJobLabel) && labels.contains(kRankLabel) &&
         labels.contains(kRanksLabel);
}

absl::Status NotThisJobs(const std::string& pool, const Labels& labels) {
  return absl::InvalidArgumentError(absl::StrCat(
      "it needs a pool called ", Quote(pool), ", and that is not this job's",
      IsMadeByRun(labels)
          ? " but belongs to the job " + Quote(LabelOf(labels, kJobLabel))
          : "",
      "; use another name, or delete that pool"));
}

absl::Status CheckTtl(absl::Duration ttl) {
  if (ttl == absl::InfiniteDuration() ||
      (ttl > absl::ZeroDuration() && ttl <= absl::Hours(24) * kMaxTtlDays)) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrCat(
      "`ttl` is ", absl::FormatDuration(ttl),
      "; give a positive time of at most ten years, or none to keep the job "
      "for ever"));
}

}  // namespace

std::string PoolName(std::string_view job, int rank, std::string_view part) {
  std::string name(job);
  if (rank != 0) absl::StrAppend(&name, ".rank", rank);
  if (!part.empty()) name.append(".").append(part);
  return name;
}

absl::StatusOr<Pool> OpenToRead(Client& client, std::string_view name,
                                const std::string& owner) {
  const PoolOptions options = {.read_only = true, .owner = owner};
  absl::StatusOr<Pool> pool = client.OpenPool(name, Device::Host(), options);
  if (pool.ok()) return pool;
  ErrorDetail detail = DetailOf(pool.status());
  if (detail.reason != "POOL_ON_OTHER_DEVICE") return pool;
  ASSIGN_OR_RETURN(const Device device,
                   Device::Parse(detail.variables["device"]));
  return client.OpenPool(name, device, options);
}

absl::Status RefuseJobTensors(std::span<const TensorSpec> specs,
                              std::string_view pool) {
  for (const TensorSpec& spec : specs) {
    const std::string& name = spec.name;
    if (name == kControlTensor || name == kBegunTensor ||
        name == v1_job::kManifestTensor || name == "run/header") {
      return absl::InvalidArgumentError(
          "it is a plain pool's file, and its tensor " + Quote(name) +
          " would make the pool pass for a job's; restore only a snapshot of "
          "the whole job");
    }
    if (name == kImageTensor && pool.ends_with(ImagePool(""))) {
      return absl::InvalidArgumentError(
          "it is a plain pool's file, and as " + Quote(pool) +
          " it would pass for a job's snapshot; use another name");
    }
  }
  return absl::OkStatus();
}

bool IsImagePool(Pool& pool) {
  const absl::StatusOr<std::vector<Tensor>> tensors = pool.ListTensors();
  return pool.name().ends_with(ImagePool("")) && tensors.ok() &&
         tensors->size() == 1 && tensors->front().spec().name == kImageTensor;
}

absl::StatusOr<std::unique_ptr<JobPools>> JobPools::Open(
    Client client, std::string_view job, int rank, int ranks, Device device,
    const RunOptions& options) {
  std::unique_ptr<JobPools> self(
      new JobPools(std::move(client), job, rank, ranks, device));
  RETURN_IF_ERROR(CheckTtl(options.ttl));
  RETURN_IF_ERROR(self->Claim());
  RETURN_IF_ERROR(self->RefuseForeignPools());
  self->options_ = {.durable = true,
                    .on_wait = options.on_wait,
                    .ttl = options.ttl,
                    .room_ahead = kRoomAheadBytes};
  for (const auto& [pool, part] :
       {std::pair(&self->live_, ""), std::pair(&self->copies_, kCopiesPart)}) {
    absl::StatusOr<Pool> opened = self->OpenPart(part);
    if (options.standby && absl::IsFailedPrecondition(opened.status())) {
      self->stood_by_ = true;
      self->options_.wait = absl::InfiniteDuration();
      opened = self->OpenPart(part);
    }
    ASSIGN_OR_RETURN(*pool, std::move(opened));
  }
  self->options_.on_wait = nullptr;  // It need not outlive this call.
  self->options_.wait = absl::ZeroDuration();
  RETURN_IF_ERROR(self->CheckLiveContents(options.fresh));
  return self;
}

bool JobPools::IsForeign(const Labels& labels, std::string_view part) const {
  if (LabelOf(labels, kPartLabel) != part) return true;
  return IsMadeByRun(labels) ? LabelOf(labels, kJobLabel) != job_
                             : !part.empty();
}

// To open a pool would wake it, move it to this GPU, or wait for its writer.
absl::Status JobPools::RefuseForeignPools() {
  ASSIGN_OR_RETURN(const std::vector<ListedPool> pools,
                   ListPools(client_, "", ""));
  for (const ListedPool& pool : pools) {
    for (const char* part : {"", kCopiesPart}) {
      if (pool.name == PoolName(job_, rank_, part) &&
          IsForeign(pool.labels, part)) {
        return NotThisJobs(pool.name, pool.labels);
      }
    }
  }
  return absl::OkStatus();
}

// Only its tensors can tell whose a pool without labels is.
absl::Status JobPools::CheckLiveContents(bool fresh) {
  Pool& pool = live();
  if (IsEmpty(pool)) return absl::OkStatus();
  const bool of_a_run = pool.FindTensor(kControlTensor).ok();
  if (!IsMadeByRun(pool.labels())) {
    bool foreign = (rank_ != 0 && !of_a_run) || IsImagePool(pool);
    if (v1_job::IsFormat1(pool)) {
      ASSIGN_OR_RETURN(auto reader, v1_job::PoolReader::Create(pool));
      const auto manifest = v1_job::ReadManifest(reader);
      foreign = manifest.ok() && manifest->rank != rank_;
    }
    if (foreign) return NotThisJobs(pool.name(), pool.labels());
  }
  if (of_a_run || fresh) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "its pool holds tensors that no run made; use another name, or pass "
      "`fresh` to delete them");
}

absl::Status JobPools::TakeCustodyOf(Pool& pool, std::string_view part) {
  // An empty pool may be left from a start with another number of ranks.
  return TakeCustody(
      pool, IsMadeByRun(pool.labels()) ? OptionsFor(part).labels : Labels(),
      options_.ttl);
}

absl::Status JobPools::StartGuard() {
  // A CPU pool that this run has not needed yet is the job's all the same.
  RETURN_IF_ERROR(FindCpuPool());
  std::vector<Pool> pools;
  for (const auto& [pool, part] :
       {std::pair(&live_, ""), std::pair(&copies_, kCopiesPart),
        std::pair(&cpu_, kCpuPart)}) {
    if (!*pool) continue;
    RETURN_IF_ERROR(TakeCustodyOf(**pool, part));
    pools.push_back(**pool);
  }
  guard_ = std::make_unique<PoolGuard>(client_, job_, ranks_, std::move(pools));
  return absl::OkStatus();
}

absl::Status JobPools::Claim() {
  using Key = std::pair<const void*, std::string>;
  struct Claims {
    std::mutex mutex;
    std::set<Key> pools;
  };
  static Claims* const claims = new Claims;  // Runs may end after exit begins.
  const Key key(&client_.impl(), PoolName(job_, rank_));
  const std::lock_guard lock(claims->mutex);
  if (!claims->pools.insert(key).second) {
    return absl::FailedPreconditionError(
        "it has a live writer in this process; close that run first");
  }
  claim_ = std::shared_ptr<void>(claims, [key](void*) {
    const std::lock_guard release(claims->mutex);
    claims->pools.erase(key);
  });
  return absl::OkStatus();
}

JobPools::~JobPools() {
  guard_.reset();
  for (std::optional<Pool>* pool : {&cpu_, &live_, &copies_}) {
    if (*pool && IsEmpty(**pool)) (*pool)->Delete().IgnoreError();
  }
}

PoolOptions JobPools::OptionsFor(std::string_view part) const {
  PoolOptions options = options_;
  options.labels = {{kJobLabel, job_},
                    {kRankLabel, absl::StrCat(rank_)},
                    {kRanksLabel, absl::StrCat(ranks_)}};
  if (!part.empty()) options.labels[kPartLabel] = part;
  return options;
}

absl::StatusOr<Pool> JobPools::OpenPart(std::string_view part) {
  const std::string name = PoolName(job_, rank_, part);
  ASSIGN_OR_RETURN(
      Pool pool, client_.OpenPool(name, part.empty() ? device_ : Device::Host(),
                                  OptionsFor(part)));
  if (IsForeign(pool.labels(), part)) return NotThisJobs(name, pool.labels());
  return pool;
}

absl::StatusOr<Pool> JobPools::cpu() {
  if (cpu_) return *cpu_;
  if (guard_ != nullptr && !guard_->IsSound()) {
    ASSIGN_OR_RETURN(cpu_,
                     MakeLostPool(client_, PoolName(job_, rank_, kCpuPart),
                                  Device::Host(), OptionsFor(kCpuPart)));
  } else {
    ASSIGN_OR_RETURN(Pool pool, OpenPart(kCpuPart));
    if (guard_ != nullptr) RETURN_IF_ERROR(TakeCustodyOf(pool, kCpuPart));
    cpu_ = std::move(pool);
  }
  if (guard_ != nullptr) guard_->Add(*cpu_);
  return *cpu_;
}

absl::Status JobPools::MarkFormat(Backend& backend, Stream stream) {
  ASSIGN_OR_RETURN(const Tensor control,
                   live_->GetOrCreateTensor({kControlTensor, DType::kUInt64}));
  return backend.Write(control.data(), BytesOf(checkpoint::kJobFormat), stream);
}

absl::Status JobPools::MarkBegun() {
  return live_->GetOrCreateTensor({kBegunTensor, DType::kUInt8, {0}}).status();
}

absl::Status JobPools::Reset(std::optional<Pool>& pool, std::string_view part) {
  if (IsEmpty(*pool) && pool->suspect().empty()) return absl::OkStatus();
  RETURN_IF_ERROR(pool->Delete());
  pool.reset();
  ASSIGN_OR_RETURN(pool, OpenPart(part));
  return absl::OkStatus();
}

absl::Status JobPools::FindCpuPool() {
  if (cpu_) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::vector<ListedPool> pools,
                   ListPools(client_, kJobLabel, job_));
  const bool exists = std::ranges::any_of(pools, [&](const ListedPool& pool) {
    return pool.name == PoolName(job_, rank_, kCpuPart) &&
           !IsForeign(pool.labels, kCpuPart);
  });
  return exists ? cpu().status() : absl::OkStatus();
}

absl::Status JobPools::DeleteCpuPool() {
  RETURN_IF_ERROR(FindCpuPool());
  if (cpu_) RETURN_IF_ERROR(cpu_->Delete());
  cpu_.reset();
  return absl::OkStatus();
}

absl::Status JobPools::ResetLive() {
  RETURN_IF_ERROR(DeleteCpuPool());
  return Reset(live_, "");
}

absl::Status JobPools::ResetCopies() { return Reset(copies_, kCopiesPart); }

absl::Status JobPools::Delete() {
  // Guarded pools are deleted by their leases alone, since another writer may
  // have their names by now.
  const bool guarded = std::exchange(guard_, nullptr) != nullptr;
  if (!guarded) RETURN_IF_ERROR(FindCpuPool());
  for (std::optional<Pool>* pool : {&cpu_, &live_, &copies_}) {
    if (*pool && (!guarded || ReachDaemon(client_))) {
      const absl::Status status = (*pool)->Delete();
      if (!guarded || !IsOutage(status)) RETURN_IF_ERROR(status);
    }
    pool->reset();
  }
  return absl::OkStatus();
}

}  // namespace gpumemd::resume
