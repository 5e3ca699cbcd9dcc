// The tensors of a run's pool. docs/resume.md describes the format.

#ifndef GPUMEMD_CLIENT_WORKER_RESUME_LAYOUT_H_
#define GPUMEMD_CLIENT_WORKER_RESUME_LAYOUT_H_

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/worker/optimizer/step_plan.h"
#include "gpumemd/pool.h"
#include "gpumemd/run.h"

namespace gpumemd {

// Raise it with any change to these tensors or to the structs that they hold.
inline constexpr uint64_t kRunFormat = 1;

inline constexpr std::string_view kControlTensor = "run/control";
inline constexpr std::string_view kManifestTensor = "run/manifest";

// Words of the pool, each changed by one untearable store. A commit has a
// sequence number, and passes through the three stages in order.
struct Control {
  uint64_t format;
  uint64_t prepared;   // The pool has all that it needs, reduced by all ranks.
  uint64_t decided;    // Every rank had prepared, so it will be carried out.
  uint64_t committed;  // It has been carried out.
  // The sequence number that the last process found or began with; 0 once that
  // process has closed the run.
  uint64_t attached_at;
  uint64_t deaths;
  uint64_t job;  // Random, and the same in all pools of one job.
  uint64_t ranks;
  uint64_t first_step;  // The step that follows commit 1.
};

// An `attached_at` that says the ranks are about to delete their pools.
inline constexpr uint64_t kFinishing = UINT64_MAX;

inline std::string RecordTensor(uint64_t sequence) {
  return "run/record/" + std::to_string(sequence % 2);
}

struct RunLayout {
  struct Optimizer {
    Rule rule;
    std::vector<Parameter> parameters;
    // Where each parameter's new mask waits until its commit is decided.
    std::vector<uint8_t*> next_masks;
    StepJournal journal;
  };

  Control* control = nullptr;  // On the device.
  void* manifest = nullptr;
  std::vector<Tensor> weights;
  std::vector<Tensor> buffers;
  std::vector<Tensor> gradients;
  std::vector<Optimizer> optimizers;
  // Commit n uses slot n % 2 of these, so the last one's stay whole.
  std::vector<Tensor> records;
  std::array<std::vector<Tensor>, 2> shadows;
};

// What an optimizer reads. sparsity::MaskBytes pads that to the whole words
// that its kernels write.
inline uint64_t UnpaddedMaskBytes(uint64_t elements) {
  return (elements + 7) / 8;
}

absl::Status CheckRunSpec(const RunSpec& spec);

// Finds the job's tensors, or, given the manifest's size, creates them all.
absl::StatusOr<RunLayout> MapRun(
    Pool& pool, const RunSpec& spec,
    std::optional<uint64_t> manifest_bytes = std::nullopt);

}  // namespace gpumemd

#endif  // GPUMEMD_CLIENT_WORKER_RESUME_LAYOUT_H_
