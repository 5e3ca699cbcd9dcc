#ifndef GPUMEMD_KERNELS_KERNELS_H_
#define GPUMEMD_KERNELS_KERNELS_H_

#include <cstdint>
#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/axpby.h"
#include "kernels/loss_scale.h"
#include "kernels/step.h"

struct CUstream_st;

namespace gpumemd::kernels {

using Stream = CUstream_st*;

struct CopyRange {
  void* destination;
  const void* source;  // Null for zeros.
  uint64_t bytes;
};

// One device's kernels. Each call is ordered on `stream`, and its writes are
// whole before any write of a later call is made. None waits for the GPU.
class Kernels {
 public:
  virtual ~Kernels() = default;

  virtual absl::Status Run(Pass pass, const Step& step,
                           Stream stream) const = 0;
  // Carries out step.decisions. With a log, it leaves out the tiles marked
  // done, and a kill at any instant can be repaired by Replay, then Update.
  virtual absl::Status Update(const Step& step, const RedoLog& log,
                              Stream stream) const = 0;
  // Writes in place the tiles that an Update had logged when it was killed.
  virtual absl::Status Replay(const Step& step, const RedoLog& log,
                              Stream stream) const = 0;
  // See SetMaskByte.
  virtual absl::Status SetMask(const TensorEntry& tensor, const uint8_t* mask,
                               Gate gate, Stream stream) const = 0;
  // `sizes` gives the tensors and their tiles.
  virtual absl::Status Axpby(const Step& sizes, const AxpbyInput& input,
                             Stream stream) const = 0;
  virtual absl::Status UpdateLossScale(LossScale* state,
                                       const LossScaleOptions& options,
                                       Stream stream) const = 0;
  // `ranges` is on the device. Each is copied by one block or thread.
  virtual absl::Status Copy(const CopyRange* ranges, uint32_t count, Gate gate,
                            Stream stream) const = 0;
  virtual absl::Status CopyOne(const CopyRange& range, Gate gate,
                               Stream stream) const = 0;
  virtual absl::Status Vote(const Tally& tally, Stream stream) const = 0;
  // A store that no kill can tear.
  virtual absl::Status StoreWord(uint64_t* word, uint64_t value,
                                 Stream stream) const = 0;
};

std::unique_ptr<Kernels> MakeCpuKernels();
#if GPUMEMD_HAS_CUDA
// Creates the GPU's primary context if need be, and loads the kernels.
absl::StatusOr<std::unique_ptr<Kernels>> MakeCudaKernels(int ordinal);
#endif

}  // namespace gpumemd::kernels

#endif  // GPUMEMD_KERNELS_KERNELS_H_
