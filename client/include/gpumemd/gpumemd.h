// The C ABI. Each function does what the C++ method of the same name does, and
// the C++ headers hold the full contracts.
//
// A function that can fail returns 0 or a canonical gRPC status code, and then
// gpumemd_last_error says why. Handles are released by their own function,
// which takes null too. Strings are UTF-8. A stream is a cudaStream_t, and a
// device is "host", "cpu", "cuda", "cuda:N" or a GPU's UUID.

#ifndef GPUMEMD_GPUMEMD_H_
#define GPUMEMD_GPUMEMD_H_

#include "gpumemd/c/allocator.h"
#include "gpumemd/c/base.h"
#include "gpumemd/c/batch_norm.h"
#include "gpumemd/c/communicator.h"
#include "gpumemd/c/gradients.h"
#include "gpumemd/c/memory.h"
#include "gpumemd/c/optimizers.h"
#include "gpumemd/c/registration.h"
#include "gpumemd/c/run.h"
#include "gpumemd/c/snapshot.h"
#include "gpumemd/c/sparsity.h"
#include "gpumemd/c/zero.h"

#endif  // GPUMEMD_GPUMEMD_H_
