// LoadPool. It is here because it must know what would pass for a job's pool.

#include <mutex>
#include <utility>

#include "client/memory/custody.h"
#include "client/worker/checkpoint/model_files.h"
#include "client/worker/resume/job_pools.h"
#include "gpumemd/load.h"
#include "platform/errors.h"
#include "platform/status_macros.h"
#include "platform/text.h"
#include "proto/pool_labels.h"

namespace gpumemd {
namespace {

using snapshot::ModelFiles;

bool IsOf(const Pool& pool, const ModelFiles& files) {
  const auto source = pool.labels().find(kSourceLabel);
  return source != pool.labels().end() && source->second == files.identity();
}

absl::Status Taken(const Pool& pool) {
  return absl::AlreadyExistsError(
      "pool " + Quote(pool.name()) +
      (pool.labels().contains(kSourceLabel)
           ? " was loaded from other files, or from these before they changed"
           : " is in use for other tensors") +
      "; delete it, or use another name");
}

absl::Status RequireEmptyOrOf(Pool& pool, const ModelFiles& files) {
  if (!pool.suspect().empty()) {
    return absl::DataLossError("pool " + Quote(pool.name()) + " is suspect (" +
                               pool.suspect() + "); delete it first");
  }
  ASSIGN_OR_RETURN(const auto tensors, pool.ListTensors());
  return tensors.empty() || IsOf(pool, files) ? absl::OkStatus() : Taken(pool);
}

// Also refuses another's pool at once, where OpenShared would wait for its
// writer.
absl::StatusOr<Device> DefaultDevice(Client& client, std::string_view name,
                                     const ModelFiles& files) {
  absl::StatusOr<Pool> pool = resume::OpenToRead(client, name);
  if (absl::IsNotFound(pool.status())) {
    return Device::GpuCount() > 0 ? Device::Gpu(0) : Device::Host();
  }
  RETURN_IF_ERROR(pool.status());
  RETURN_IF_ERROR(RequireEmptyOrOf(*pool, files));
  return pool->device();
}

absl::Status Fill(Client& client, Pool& pool, const ModelFiles& files,
                  const snapshot::Progress& progress) {
  RETURN_IF_ERROR(RequireEmptyOrOf(pool, files));
  RETURN_IF_ERROR(files.LoadInto(pool, progress));
  RETURN_IF_ERROR(AddLabels(pool, {{kSourceLabel, files.identity()}}));
  // Until now a new pool would have gone with its loader. This is the same
  // lease again.
  RETURN_IF_ERROR(client
                      .OpenPool(pool.name(), pool.device(),
                                {.durable = true, .staged = true})
                      .status());
  return pool.FinishLoading();
}

absl::StatusOr<Pool> Load(Client& client, std::string_view name,
                          const std::string& path, std::optional<Device> device,
                          const snapshot::Progress& progress) {
  ASSIGN_OR_RETURN(const ModelFiles files, ModelFiles::Open(path));
  RETURN_IF_ERROR(resume::RefuseJobTensors(files.specs(), name));
  // Two threads would share one writer's lease, and both would load.
  static std::mutex loading;
  const std::lock_guard lock(loading);
  ASSIGN_OR_RETURN(const Device usual, DefaultDevice(client, name, files));
  const PoolOptions options = {
      .wait = absl::InfiniteDuration(),
      .on_wait = [&](std::string_view) { return !progress || progress(0, 0); },
      .labels = {{kSourceLabel, files.identity()}},
      .room_ahead = 0};
  while (true) {
    ASSIGN_OR_RETURN(Pool pool,
                     client.OpenShared(name, device.value_or(usual), options));
    const bool loads = !pool.read_only();
    if (loads) RETURN_IF_ERROR(Fill(client, pool, files, progress));
    if (IsOf(pool, files)) return pool;
    if (!loads) return Taken(pool);
    // The pool was made by hand, and only a new lease shows its new label.
  }
}

}  // namespace

absl::StatusOr<Pool> LoadPool(Client& client, std::string_view name,
                              const std::string& path,
                              std::optional<Device> device,
                              const snapshot::Progress& progress) {
  absl::StatusOr<Pool> pool = Load(client, name, path, device, progress);
  RETURN_IF_ERROR(WithContext(pool.status(), "cannot load " + Quote(path)));
  return pool;
}

}  // namespace gpumemd
