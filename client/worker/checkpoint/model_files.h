#ifndef GPUMEMD_CLIENT_WORKER_CHECKPOINT_MODEL_FILES_H_
#define GPUMEMD_CLIENT_WORKER_CHECKPOINT_MODEL_FILES_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/worker/checkpoint/reader.h"
#include "gpumemd/pool.h"
#include "gpumemd/snapshot_info.h"

namespace gpumemd::snapshot {

// A model's safetensors: one file, or the shards that an index lists.
class ModelFiles {
 public:
  // `path` is a file, an index, or a folder with either. Reads and checks all
  // the headers, and holds the files open.
  static absl::StatusOr<ModelFiles> Open(const std::string& path);

  // In the order in which the files have them.
  const std::vector<TensorSpec>& specs() const { return specs_; }
  // Tells these files, as they were when opened, from any others.
  const std::string& identity() const { return identity_; }

  // Creates the tensors in `pool`, and fills them. ABORTED if a file has
  // changed since it was opened.
  absl::Status LoadInto(Pool& pool, const Progress& progress) const;

 private:
  struct File {
    std::string context;  // For errors; empty if it is `path` itself.
    Reader reader;
    std::vector<Reader::Range> ranges;  // Of its specs, without their data.
  };

  ModelFiles() = default;

  absl::Status AddFile(const std::string& path, std::string context);
  absl::Status AddShards(const std::string& index);
  absl::StatusOr<std::string> Identify() const;

  std::vector<File> files_;
  std::vector<TensorSpec> specs_;
  std::string identity_;
};

}  // namespace gpumemd::snapshot

#endif  // GPUMEMD_CLIENT_WORKER_CHECKPOINT_MODEL_FILES_H_
