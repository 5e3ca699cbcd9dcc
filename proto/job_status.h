// What a job and the daemon agree on: the labels of the job's pools, and the
// words in which it says how far it has safely got.

#ifndef GPUMEMD_PROTO_JOB_STATUS_H_
#define GPUMEMD_PROTO_JOB_STATUS_H_

#include <cstdint>

namespace gpumemd {

// Every pool of a job has these three labels: its name, and two numbers.
inline constexpr char kJobLabel[] = "job";
inline constexpr char kRankLabel[] = "rank";
inline constexpr char kRanksLabel[] = "ranks";
// A rank's live pool is called JOB, or JOB.rankR from rank 1 on. Its other
// pools, which are on the host, add a dot and the value of this label.
inline constexpr char kPartLabel[] = "part";
inline constexpr char kCopiesPart[] = "copies";  // Commits and host copies.
inline constexpr char kCpuPart[] = "cpu";        // A GPU job's CPU tensors.

// A tensor of the copies pool, which holds a JobStatus. The daemon reads it
// when asked, so a commit makes no call.
inline constexpr char kJobStatusTensor[] = "run/status";

// Each word is changed by one store, and comes from an untrusted process.
struct JobStatus {
  // One more than the newest step that survives any death of the job's
  // processes and a fault of its GPUs; 0 while there is none. For a job without
  // host copies, that of its snapshot.
  uint64_t safe_step_plus_one;
  int64_t safe_unix_nanos;  // When that step was committed.
  // Not 0 if the job keeps host copies, and one has that step. Only then can it
  // do without its live pool: the daemon cannot tell whether a file exists.
  uint64_t has_host_copy;
};

}  // namespace gpumemd

#endif  // GPUMEMD_PROTO_JOB_STATUS_H_
