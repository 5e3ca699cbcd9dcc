#ifndef GPUMEMD_CLIENT_CAPI_REGISTRATION_H_
#define GPUMEMD_CLIENT_CAPI_REGISTRATION_H_

#include "gpumemd/registration.h"

struct gpumemd_registration {
  gpumemd::Registration registration;
};

#endif  // GPUMEMD_CLIENT_CAPI_REGISTRATION_H_
