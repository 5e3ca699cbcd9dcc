#ifndef GPUMEMD_DAEMON_STORE_RECORD_STORE_H_
#define GPUMEMD_DAEMON_STORE_RECORD_STORE_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "daemon/ledger/records.pb.h"

namespace gpumemd {

// Keeps the ledger's records through the daemon's death, though not through
// the machine's, which takes the memory too. Not thread-safe.
class RecordStore {
 public:
  virtual ~RecordStore() = default;

  // A Change that puts every record, in order of id.
  virtual absl::StatusOr<ledger::Change> Load() = 0;
  // All of it or none.
  virtual absl::Status Write(const ledger::Change& change) = 0;
};

// Creates the file, or migrates it to this version's format.
//
//   FAILED_PRECONDITION  A later version wrote it.
//   DATA_LOSS            It is damaged.
absl::StatusOr<std::unique_ptr<RecordStore>> OpenSqliteStore(
    const std::string& path);

// That this version can read the file, if there is one. Changes nothing.
absl::Status CheckSqliteStoreVersion(const std::string& path);

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_STORE_RECORD_STORE_H_
