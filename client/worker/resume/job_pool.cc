#include "client/worker/resume/job_pool.h"

#include <algorithm>
#include <mutex>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "platform/status_macros.h"

namespace gpumemd {

absl::StatusOr<WriterClaim> ClaimWriter(const void* control) {
  struct Claims {
    std::mutex mutex;
    std::set<const void*> controls;
  };
  static Claims* const claims = new Claims;  // Runs may end after exit begins.
  {
    const std::lock_guard lock(claims->mutex);
    if (!claims->controls.insert(control).second) {
      return absl::FailedPreconditionError(
          "it has a live writer in this process; close that run first");
    }
  }
  return WriterClaim(control, [](const void* claimed) {
    const std::lock_guard lock(claims->mutex);
    claims->controls.erase(claimed);
  });
}

std::string RankPoolName(std::string_view job, int rank) {
  return std::string(job) + (rank == 0 ? "" : absl::StrCat(".rank", rank));
}

std::map<std::string, std::string> JobLabels(std::string_view job, int rank,
                                             int ranks) {
  return {{"job", std::string(job)},
          {"rank", absl::StrCat(rank)},
          {"ranks", absl::StrCat(ranks)}};
}

JobPool::JobPool(Client& client, Pool pool, PoolOptions options)
    : client_(&client), pool_(std::move(pool)), options_(std::move(options)) {}

absl::StatusOr<JobPool> JobPool::Open(Client& client, std::string_view job_name,
                                      int rank, int ranks, Device device,
                                      const RunOptions& options) {
  if (options.fresh && options.standby) {
    return absl::InvalidArgumentError(
        "a fresh standby would discard the state that it takes over; pass only "
        "one of `fresh` and `standby`");
  }
  const std::string name = RankPoolName(job_name, rank);
  PoolOptions pool_options = {.durable = true,
                              .on_wait = options.on_wait,
                              .labels = JobLabels(job_name, rank, ranks)};
  absl::StatusOr<Pool> pool = client.OpenPool(name, device, pool_options);
  const bool stands_by =
      options.standby && absl::IsFailedPrecondition(pool.status());
  if (stands_by) {
    pool_options.wait = absl::InfiniteDuration();
    pool = client.OpenPool(name, device, pool_options);
  }
  RETURN_IF_ERROR(pool.status());
  JobPool job(client, *std::move(pool), std::move(pool_options));

  if (const auto control = job.pool().FindTensor(kControlTensor);
      control.ok()) {
    RETURN_IF_ERROR(ClaimWriter(control->data()).status());
  } else if (!options.fresh) {
    ASSIGN_OR_RETURN(const bool empty, job.IsEmpty());
    if (!empty) {
      return absl::FailedPreconditionError(
          "its pool holds tensors that no run made; use another name, or pass "
          "`fresh` to delete them");
    }
    if (stands_by) {
      job.DeleteIfEmpty();
      return absl::AlreadyExistsError(
          "its writer finished it, or failed before its first step, so there "
          "is nothing for this standby to take over");
    }
  }
  return job;
}

absl::StatusOr<bool> JobPool::IsEmpty() {
  ASSIGN_OR_RETURN(const auto tensors, pool_->ListTensors());
  return tensors.empty();
}

absl::Status JobPool::Reset() {
  ASSIGN_OR_RETURN(const bool empty, IsEmpty());
  if (empty) return absl::OkStatus();
  const std::string name = pool_->name();
  const Device device = pool_->device();
  RETURN_IF_ERROR(pool_->Delete());
  pool_.reset();  // Frees the old memory before the new is asked for.
  ASSIGN_OR_RETURN(pool_, client_->OpenPool(name, device, options_));
  return absl::OkStatus();
}

void JobPool::DeleteIfEmpty() {
  if (pool_ && IsEmpty().value_or(false)) pool_->Delete().IgnoreError();
}

absl::StatusOr<Control> ReadControl(Pool& pool, Backend& backend,
                                    Stream stream) {
  Control control = {};
  const absl::StatusOr<Tensor> tensor = pool.FindTensor(kControlTensor);
  if (absl::IsNotFound(tensor.status())) return control;
  RETURN_IF_ERROR(tensor.status());
  RETURN_IF_ERROR(backend.Read(
      &control, tensor->data(),
      std::min<uint64_t>(sizeof(control), tensor->bytes()), stream));
  const bool blank = control.format == 0 && control.decided == 0;
  if (control.format != kRunFormat && !blank) {
    return absl::FailedPreconditionError(absl::StrCat(
        "its state has format ", control.format, ", and this library reads ",
        kRunFormat, "; upgrade gpumemd, or pass `fresh` to start over"));
  }
  return control;
}

absl::StatusOr<Manifest> ReadManifest(Pool& pool, Backend& backend,
                                      Stream stream) {
  ASSIGN_OR_RETURN(const Tensor tensor, pool.FindTensor(kManifestTensor));
  std::string manifest(tensor.bytes(), '\0');
  RETURN_IF_ERROR(
      backend.Read(manifest.data(), tensor.data(), manifest.size(), stream));
  return ParseManifest(manifest);
}

}  // namespace gpumemd
