// The host's share of one commit, and its stored form.

#ifndef GPUMEMD_CLIENT_WORKER_RESUME_RECORD_H_
#define GPUMEMD_CLIENT_WORKER_RESUME_RECORD_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/worker/backend/backend.h"
#include "gpumemd/run.h"
#include "gpumemd/tensor.h"

namespace gpumemd {

struct OptimizerRecord {
  // A parameter's mask once the commit is carried out.
  enum class Mask : uint8_t { kNone, kKept, kNew };

  bool stepped = false;
  std::vector<Mask> masks;
};

struct Record {
  uint64_t sequence = 0;  // The step that follows it, plus 1.
  absl::Time time;
  std::vector<OptimizerRecord> optimizers;
  std::string state;
};

// The most bytes that a record of this job can take.
uint64_t RecordCapacity(const RunSpec& spec);

// Returns how many bytes it takes.
absl::StatusOr<uint64_t> UploadRecord(Backend& backend, const Record& record,
                                      void* destination, Stream stream);

// DATA_LOSS unless `slot` holds the whole record of that sequence number.
absl::StatusOr<Record> ReadRecord(Backend& backend, const RunSpec& spec,
                                  uint64_t sequence, const Tensor& slot,
                                  Stream stream);

}  // namespace gpumemd

#endif  // GPUMEMD_CLIENT_WORKER_RESUME_RECORD_H_
