// gpumemd-bench: times a collective on plain, registered and symmetric buffers.

#ifndef GPUMEMD_CLIENT_BENCH_BENCH_H_
#define GPUMEMD_CLIENT_BENCH_BENCH_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "gpumemd/communicator.h"
#include "gpumemd/registration.h"

namespace gpumemd::bench {

struct Options {
  uint64_t min_bytes = 32 << 20;
  uint64_t max_bytes = 32 << 20;
  uint64_t step_bytes = 1 << 20;
  uint64_t step_factor = 1;
  int ranks = 0;  // 0 for the launcher's, or else one for each GPU.
  int iterations = 20;
  int warmups = 5;
  bool check = true;
  int root = 0;
  // As nccl-tests spells them.
  std::string type = "float";
  std::string op = "sum";
  std::string collective = "all_reduce";
  std::vector<std::string> buffers = {"plain", "registered", "symmetric"};
  bool host = false;
  bool json = false;
  std::string directory;  // The daemon's.
  double timeout_seconds = 60;
  // How the names of its pools begin.
  std::string pool_prefix = "bench/";
};

struct Timing {
  double microseconds = 0;
  double algorithm_bandwidth = 0;  // In GB/s.
  double bus_bandwidth = 0;
  std::optional<uint64_t> wrong;  // Elements, over all ranks.
};

struct Row {
  uint64_t bytes = 0;
  uint64_t count = 0;
  // Empty where the collective has no such form.
  std::optional<Timing> out_of_place;
  std::optional<Timing> in_place;
};

// All sizes, on one kind of buffer.
struct Sweep {
  std::string buffers;
  std::vector<Row> rows;
  // What NCCL was seen to do with this rank's buffers, unless they are plain.
  std::optional<BufferReport> report;
  // The same, before the last size ran in place.
  std::optional<BufferReport> earlier_report;
};

// Elements, over all ranks and sizes.
uint64_t WrongIn(const Sweep& sweep);
// Such as "NVLS".
std::string NameOf(BufferPath path);
// The path, and why NCCL took no better one; empty for plain buffers.
std::string PathOf(const Sweep& sweep);

absl::StatusOr<Sweep> RunSweep(Communicator& group, const Options& options,
                               const std::string& buffers);

// `ranks` describes each.
void PrintHeading(const Options& options, const std::string& backend,
                  const std::vector<std::string>& ranks);
void PrintSweep(const Options& options, const Sweep& sweep);
void PrintComparison(const std::vector<Sweep>& sweeps);
void PrintJson(const Options& options, const std::string& backend, int ranks,
               const std::vector<Sweep>& sweeps);

// Runs this program once for each rank, and returns the exit code of the first
// to fail, or 0.
absl::StatusOr<int> StartRanks(int ranks, int argc, char** argv);

}  // namespace gpumemd::bench

#endif  // GPUMEMD_CLIENT_BENCH_BENCH_H_
