// SavePool and RestorePool, for jobs and plain pools alike.

#include <utility>

#include "client/worker/checkpoint/job_file.h"
#include "client/worker/checkpoint/pool_file.h"
#include "client/worker/resume/fallback.h"
#include "client/worker/resume/job_pools.h"
#include "client/worker/resume/job_reader.h"
#include "gpumemd/snapshot.h"
#include "platform/errors.h"
#include "platform/status_macros.h"
#include "platform/text.h"

namespace gpumemd::snapshot {
namespace {

absl::StatusOr<Info> SaveJob(const resume::JobCopy& copy,
                             const std::string& path,
                             const Progress& progress) {
  ASSIGN_OR_RETURN(Draft draft, Draft::Create(path));
  std::vector<RankImage> images;
  images.reserve(copy.ranks.size());
  for (const checkpoint::Slot& slot : copy.ranks) {
    images.push_back(RankImage::Of(slot, copy.ranks.size() > 1));
  }
  ASSIGN_OR_RETURN(const JobPlan plan,
                   PlanJobFile(images, copy.origin, draft.id()));
  std::vector<Piece> pieces;
  for (const std::vector<Piece>& own : plan.pieces) {
    pieces.insert(pieces.end(), own.begin(), own.end());
  }
  ASSIGN_OR_RETURN(Info info, WriteFile(draft, plan.layout, plan.header, pieces,
                                        Device::Host(), progress,
                                        [&] { return copy.CheckUnchanged(); }));
  info.step = copy.origin.step;
  info.repaired = copy.repaired;
  return info;
}

absl::StatusOr<Info> Save(Client& client, std::string_view name,
                          const std::string& path, const ReadOptions& options,
                          Staging staging) {
  ASSIGN_OR_RETURN(auto job, resume::JobReader::Open(client, name, options));
  if (!job) {
    ASSIGN_OR_RETURN(Pool pool,
                     resume::OpenToRead(client, name, options.owner));
    ASSIGN_OR_RETURN(Draft draft, Draft::Create(path));
    return SavePlainPool(pool, draft, options.progress);
  }
  resume::JobReader::Request request;
  if (staging == Staging::kHost) request.buffered = true;
  absl::StatusOr<Info> info;
  RETURN_IF_ERROR(job->Read(request, [&](const resume::JobCopy& copy) {
    info = SaveJob(copy, path, options.progress);
    return info.status();
  }));
  return info;
}

absl::Status KeepImage(const Reader& reader, Pool& pool,
                       const Progress& progress) {
  const auto bytes = static_cast<int64_t>(reader.layout().file_bytes());
  ASSIGN_OR_RETURN(
      const Tensor image,
      pool.GetOrCreateTensor({resume::kImageTensor, DType::kUInt8, {bytes}}));
  return reader.CopyTo(static_cast<char*>(image.data()), progress);
}

// Whether an empty pool of that name exists, and on which device.
absl::StatusOr<std::optional<Device>> CheckVacant(Client& client,
                                                  std::string_view name) {
  absl::StatusOr<Pool> pool = resume::OpenToRead(client, name);
  if (absl::IsNotFound(pool.status())) return std::nullopt;
  RETURN_IF_ERROR(pool.status());
  ASSIGN_OR_RETURN(const auto tensors, pool->ListTensors());
  if (tensors.empty()) return pool->device();
  return absl::AlreadyExistsError(
      "pool " + Quote(name) + " has tensors; delete it, or use another name");
}

absl::StatusOr<Info> Restore(Client& client, std::string name,
                             const std::string& path,
                             std::optional<Device> device,
                             const Progress& progress) {
  ASSIGN_OR_RETURN(const Reader reader, Reader::Open(path));
  const uint64_t bytes = reader.layout().file_bytes();
  Info info = {.done = true, .written_bytes = bytes, .total_bytes = bytes};
  if (const auto origin = OriginOf(reader); origin.ok()) {
    if (device && !device->is_host()) {
      return absl::InvalidArgumentError(
          "a job chooses its devices when it resumes; give none");
    }
    // A job's own pools may stay: they win if they give a whole step.
    absl::StatusOr<Pool> first = resume::OpenToRead(client, name);
    if (!first.ok() || !first->FindTensor(resume::kControlTensor).ok()) {
      RETURN_IF_ERROR(CheckVacant(client, name).status());
    }
    info.step = origin->step;
    name = resume::ImagePool(name);
    device = Device::Host();
  } else {
    ASSIGN_OR_RETURN(const std::vector<TensorSpec> specs, SpecsIn(reader));
    RETURN_IF_ERROR(resume::RefuseJobTensors(specs, name));
  }
  ASSIGN_OR_RETURN(const std::optional<Device> made, CheckVacant(client, name));
  const bool to_gpu = CameFromGpu(reader) && Device::GpuCount() > 0;
  info.device =
      device.value_or(made.value_or(to_gpu ? Device::Gpu(0) : Device::Host()));
  ASSIGN_OR_RETURN(
      Pool pool,
      client.OpenPool(name, *info.device, {.durable = true, .staged = true}));
  // Again, now that nobody else can fill it.
  RETURN_IF_ERROR(CheckVacant(client, name).status());
  absl::Status status = info.step ? KeepImage(reader, pool, progress)
                                  : LoadPlainPool(reader, pool, progress);
  if (status.ok()) status = pool.Publish();
  if (!status.ok() && !made) pool.Delete().IgnoreError();
  RETURN_IF_ERROR(status);
  return info;
}

}  // namespace

absl::StatusOr<Info> SavePool(Client& client, std::string_view name,
                              const std::string& path,
                              const ReadOptions& options, Staging staging) {
  absl::StatusOr<Info> info = Save(client, name, path, options, staging);
  RETURN_IF_ERROR(WithContext(
      info.status(),
      "cannot write a snapshot of " + Quote(name) + " to " + Quote(path)));
  return info;
}

absl::StatusOr<Info> RestorePool(Client& client, std::string_view name,
                                 const std::string& path,
                                 std::optional<Device> device,
                                 const Progress& progress) {
  absl::StatusOr<Info> info =
      Restore(client, std::string(name), path, device, progress);
  RETURN_IF_ERROR(WithContext(info.status(), "cannot restore " + Quote(path)));
  return info;
}

}  // namespace gpumemd::snapshot
