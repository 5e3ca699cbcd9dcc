#ifndef GPUMEMD_CLIENT_WORKER_RESUME_FALLBACK_H_
#define GPUMEMD_CLIENT_WORKER_RESUME_FALLBACK_H_

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/worker/checkpoint/job_file.h"
#include "client/worker/resume/live_copy.h"
#include "client/worker/resume/ranks.h"
#include "client/worker/resume/source.h"
#include "gpumemd/run.h"

namespace gpumemd::resume {

// The pool in which RestorePool leaves a job's snapshot, and its one tensor.
inline std::string ImagePool(std::string_view job) {
  return std::string(job) + ".restored";
}
inline constexpr char kImageTensor[] = "snapshot";

// The snapshots that a job may start from: RunOptions::fallbacks and go_back,
// and the one that RestorePool left for it. Calls that return a status are
// collective, and fail on all ranks or on none.
class Fallback {
 public:
  // The last two must outlive it.
  Fallback(Client client, std::string job, const RunOptions& options,
           const Ranks& ranks);

  // Those that this rank can read.
  std::vector<Source> Sources() const;
  // Fails if the job's own file is no job's snapshot, and so must not be
  // overwritten.
  absl::Status CheckOwnFile() const;
  // Fails if one cannot be read, since it may have the latest step. With
  // `only_requested`, only the one to go back to must, and must exist.
  absl::Status RequireReadable(bool only_requested) const;

  // Reads the table and the state of that one. The calls below need this.
  absl::Status Take(const Source& source);
  bool found() const { return chosen_ != nullptr; }
  const std::string& source() const { return chosen_->name; }
  const state::Lineage& origin() const { return chosen_->file->origin(); }
  const std::string& state() const { return state_; }
  const std::shared_ptr<const state::Table>& table() const { return table_; }

  // Checks that it has the table's tensors and no others; with `every_byte`,
  // also that it is sound throughout.
  absl::Status Check(const state::Table& table, bool every_byte) const;
  // Checks that it has the values of the shared blocks, which Load leaves out.
  absl::Status CheckShared(const state::Table& table,
                           const SharedHomes& shared) const;
  absl::Status Load(const Placement& placement, Device device) const;

  // Deletes what RestorePool left for the job, if anything.
  void DiscardImage();

 private:
  struct File {
    std::string name;
    Source::Facts facts;
    absl::StatusOr<snapshot::JobFile> file;
  };

  absl::Status RequireNone(absl::FunctionRef<bool(const File&)> is_bad) const;
  absl::Status Agree(const absl::Status& own, const std::string& name) const;
  absl::Status ReadParts();
  snapshot::Progress Reporting(const char* action) const;

  Client client_;
  const std::string job_;
  const RunOptions& options_;
  const Ranks& ranks_;
  std::vector<File> files_;  // Those that exist, or were requested.
  bool has_image_ = false;
  const File* chosen_ = nullptr;
  std::string state_;
  std::shared_ptr<const state::Table> table_;
};

}  // namespace gpumemd::resume

#endif  // GPUMEMD_CLIENT_WORKER_RESUME_FALLBACK_H_
