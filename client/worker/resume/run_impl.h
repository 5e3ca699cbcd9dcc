#ifndef GPUMEMD_CLIENT_WORKER_RESUME_RUN_IMPL_H_
#define GPUMEMD_CLIENT_WORKER_RESUME_RUN_IMPL_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "client/worker/resume/job_pool.h"
#include "client/worker/resume/manifest.h"
#include "client/worker/resume/ranks.h"
#include "client/worker/resume/transactor.h"
#include "gpumemd/run.h"

namespace gpumemd {

class Run::Impl {
 public:
  Impl(Client client, std::string_view name, const Communicator* group)
      : client_(std::move(client)), name_(name), ranks_(group) {}

  // Collective: it fails on all ranks or on none.
  absl::Status Open(Device device, const RunSpec& spec,
                    const RunOptions& options);
  absl::Status Commit(std::string_view state, Stream stream);
  absl::Status End(bool delete_pool, Stream stream);

  const std::string& name() const { return name_; }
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

  absl::Status Lease(Opening& opening);
  absl::Status Inspect(Opening& opening);
  // For ranks that have no whole step, for the reason `loss` if it is an error.
  absl::Status MakeWay(Opening& opening, absl::Status loss);
  absl::Status Attach(Opening& opening);
  absl::Status Map(Opening& opening);
  absl::Status Start(uint64_t job, Backend& backend, Stream stream);
  absl::Status Recover(const Control& found, Record record, Stream stream);

  Client client_;
  std::string name_;
  Ranks ranks_;
};

}  // namespace gpumemd

#endif  // GPUMEMD_CLIENT_WORKER_RESUME_RUN_IMPL_H_
