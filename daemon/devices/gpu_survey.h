#ifndef GPUMEMD_DAEMON_DEVICES_GPU_SURVEY_H_
#define GPUMEMD_DAEMON_DEVICES_GPU_SURVEY_H_

#include "daemon/devices/agent.pb.h"

namespace gpumemd {

// The GPUs that can be served, and why the others cannot. It changes
// CUDA_VISIBLE_DEVICES and starts CUDA, so call it first, in a child of its
// own.
agent::Survey SurveyGpus();

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_DEVICES_GPU_SURVEY_H_
