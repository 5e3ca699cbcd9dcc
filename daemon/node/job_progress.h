#ifndef GPUMEMD_DAEMON_NODE_JOB_PROGRESS_H_
#define GPUMEMD_DAEMON_NODE_JOB_PROGRESS_H_

#include <map>
#include <optional>
#include <string>

#include "daemon/node/node.h"
#include "gpumemd/v1/resources.pb.h"
#include "proto/job_status.h"

namespace gpumemd {

struct JobProgress {
  // Whether a process writes one of the job's pools.
  bool running = false;
  // The least that the job's ranks on this node report, and never from the
  // future. Null if a rank reports none, or its copies pool is missing or
  // asleep. It is the job's own word, so only its own pools may depend on it.
  std::optional<v1::SafeStep> safe_step;
};

// Every job on the node, by JobMember::job. Drops the lock while it reads the
// jobs' memory, which may have been swapped out.
std::map<std::string, JobProgress> ReadJobProgress(Node& node,
                                                   Node::Lock& lock);

// What the rank with this live pool reports. Null if it has no safe step. May
// drop the lock.
std::optional<JobStatus> ReadStatusOfRank(Node& node, Node::Lock& lock,
                                          const PoolEntry& live);

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_NODE_JOB_PROGRESS_H_
