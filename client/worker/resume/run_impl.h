#ifndef GPUMEMD_CLIENT_WORKER_RESUME_RUN_IMPL_H_
#define GPUMEMD_CLIENT_WORKER_RESUME_RUN_IMPL_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "client/worker/resume/job_pool.h"
#include "client/worker/resume/manifest.h"
#include "client/worker/resume/ranks.h"
#include "client/worker/resume/transactor.h"
#include "gpumemd/run.h"

namespace gpumemd {

class Run::Impl {
 public:
  explicit Impl(const Communicator* group) : ranks_(group) {}

  // Collective: it fails on all ranks or on none.
  absl::Status Open(Client& client, std::string_view name, Device device,
                    const RunSpec& spec, const RunOptions& options);
  absl::Status Commit(std::string_view state, Stream stream);
  absl::Status End(bool delete_pool, Stream stream);

  Ranks& ranks() { return ranks_; }

  Manifest manifest;
  std::unique_ptr<Transactor> transactor;
  WriterClaim claim;
  Recovery recovery;
  uint64_t sequence = 0;    // Of the last commit queued.
  uint64_t first_step = 0;  // May be changed until Begin.
  absl::Status unusable;
  std::function<void()> after_begin;

 private:
  // What Open has got so far.
  struct Opening;

  absl::Status Lease(Opening& opening, Client& client, std::string_view name,
                     Device device);
  absl::Status Inspect(Opening& opening);
  absl::Status Attach(Opening& opening);
  absl::Status Map(Opening& opening);
  absl::Status Start(uint64_t job, Backend& backend, Stream stream);
  absl::Status Recover(const Control& found, Record record, Stream stream);

  Ranks ranks_;
};

}  // namespace gpumemd

#endif  // GPUMEMD_CLIENT_WORKER_RESUME_RUN_IMPL_H_
