#ifndef GPUMEMD_GRADIENT_AVERAGER_H_
#define GPUMEMD_GRADIENT_AVERAGER_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "gpumemd/communicator.h"
#include "gpumemd/device.h"
#include "gpumemd/pool.h"
#include "gpumemd/tensor.h"

namespace gpumemd {

struct GradientSpec {
  // For messages. It must be the same on all ranks.
  std::string name;
  // float16, bfloat16, float32 or float64.
  DType dtype = DType::kFloat32;
  uint64_t count = 0;
};

struct AveragerOptions {
  // The dtype in which gradients travel; by default, each one's own.
  std::optional<DType> wire;
  // A bucket is closed once it has this many bytes.
  uint64_t bucket_bytes = uint64_t{25} << 20;
  // Whether one launch copies many gradients, or each gets its own.
  bool batched_copy = true;
  // Whether the mean of a gradient that has a Home stays there, and is not
  // copied back.
  bool keep_in_buckets = false;

  // Where the buckets lie: in this pool, which is then registered; or else in
  // `memory`, which has BytesNeeded bytes aligned to 16 and outlives the
  // averager; or else in plain memory of the averager's own.
  std::optional<Pool> pool;
  bool symmetric = false;  // As RegistrationOptions::symmetric.
  void* memory = nullptr;
};

// Replaces each rank's gradients by their mean over the ranks. Buckets are
// filled from the last gradient to the first, as backward makes them, and are
// always reduced in that order. The layout depends only on specs and options,
// so a restarted job gets the same bits.
//
// A round is any number of calls to Ready, then Finish. In each list of
// gradients, a null one is missing on this rank and counts as zeros.
// Not thread-safe.
class GradientAverager {
 public:
  class Impl;

  static absl::StatusOr<uint64_t> BytesNeeded(
      int ranks, std::span<const GradientSpec> specs,
      const AveragerOptions& options);

  // Collective. FAILED_PRECONDITION, on all ranks, if their specs or options
  // differ.
  static absl::StatusOr<GradientAverager> Create(
      const Communicator& communicator, std::span<const GradientSpec> specs,
      const AveragerOptions& options = {}, Stream stream = nullptr);

  GradientAverager(GradientAverager&&) noexcept;
  GradientAverager& operator=(GradientAverager&&) noexcept;
  ~GradientAverager();

  // The gradient's place in its bucket, aligned to 16 bytes; one that lives
  // there is not copied. Null if it travels in another dtype.
  void* Home(size_t index) const;
  // How many buckets this round has started, and how many there are.
  size_t started_buckets() const;
  size_t buckets() const;

  // The gradient is final once `stream` gets here, and is only read until
  // Finish. On a GPU, full buckets are reduced on a stream of their own.
  //
  //   FAILED_PRECONDITION  Its bucket has been started in this round.
  absl::Status Ready(size_t index, void* gradient, Stream stream = nullptr);

  // Averages what is left, and has `stream` wait for it all. Returns the
  // gradients that are missing here but not on every rank; Fetch gives their
  // means. Only a rank with missing gradients waits for the device.
  absl::StatusOr<std::vector<size_t>> Finish(std::span<void* const> gradients,
                                             Stream stream = nullptr);

  // Writes the last round's means to those `gradients` that are not null.
  absl::Status Fetch(std::span<void* const> gradients, Stream stream = nullptr);

  // Gives up a round that will not be finished; all ranks must have started the
  // same buckets. `stream` waits for those.
  absl::Status Cancel(Stream stream = nullptr);

 private:
  explicit GradientAverager(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace gpumemd

#endif  // GPUMEMD_GRADIENT_AVERAGER_H_
