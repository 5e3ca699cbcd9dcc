#ifndef GPUMEMD_CLIENT_WORKER_COLLECTIVES_HOST_REDUCE_H_
#define GPUMEMD_CLIENT_WORKER_COLLECTIVES_HOST_REDUCE_H_

#include <cstdint>
#include <span>

#include "gpumemd/communicator.h"

namespace gpumemd {

// Combines the rows element by element, first to last, in 64 bits, and rounds
// at the end. `result` may be one of them. Integers wrap.
void ReduceRows(std::span<const void* const> rows, void* result, uint64_t count,
                DType dtype, ReduceOp op);

}  // namespace gpumemd

#endif  // GPUMEMD_CLIENT_WORKER_COLLECTIVES_HOST_REDUCE_H_
