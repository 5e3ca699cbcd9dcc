#ifndef GPUMEMD_CLIENT_WORKER_OPTIMIZER_STEP_TABLES_H_
#define GPUMEMD_CLIENT_WORKER_OPTIMIZER_STEP_TABLES_H_

#include <cstdint>
#include <optional>
#include <span>

#include "absl/status/statusor.h"
#include "client/worker/backend/backend.h"
#include "gpumemd/tensor.h"
#include "kernels/step.h"

namespace gpumemd {

// Empty for a dtype that cannot be trained.
std::optional<kernels::FloatType> FloatTypeOf(DType dtype);
uint64_t TilesOf(uint64_t elements);
// The entries from `first` to before `end`, which have their tiles.
kernels::Range RangeOf(std::span<const kernels::TensorEntry> entries,
                       uint32_t first, uint32_t end);

// A list of tensors cut into tiles, on the device, with the scratch that the
// passes over it need.
struct StepTables {
  // Fills in each entry's first_tile. `upload_bytes` is the room for what
  // changes from call to call; `by_tensor` adds room for per-tensor sums.
  static absl::StatusOr<StepTables> Create(
      Backend& backend, std::span<kernels::TensorEntry> entries,
      uint64_t upload_bytes, bool by_tensor, Stream stream);

  Scratch memory;
  char* upload = nullptr;
  kernels::Step step = {};  // Its tables and scratch are set.
};

}  // namespace gpumemd

#endif  // GPUMEMD_CLIENT_WORKER_OPTIMIZER_STEP_TABLES_H_
