#ifndef GPUMEMD_CLIENT_CAPI_RUN_H_
#define GPUMEMD_CLIENT_CAPI_RUN_H_

#include <cstdint>

#include "gpumemd/run.h"

struct gpumemd_run {
  gpumemd::Run run;
  uint32_t optimizer_count;
  bool ended = false;
};

#endif  // GPUMEMD_CLIENT_CAPI_RUN_H_
