#include <unistd.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdio>
#include <tuple>

#include "absl/strings/str_format.h"
#include "client/bench/bench.h"
#include "client/bench/buffer.h"
#include "client/bench/processes.h"
#include "client/bench/selftest/selftest.h"
#include "gpumemd/client.h"
#include "platform/files.h"
#include "platform/status_macros.h"
#include "platform/text.h"
#include "proto/command_description.h"

namespace gpumemd::bench {
namespace {

constexpr int kFailure = 1;
constexpr int kBadUsage = 2;
constexpr uint64_t kMaxBytes = uint64_t{1} << 40;
constexpr uint64_t kMaxSteps = 100'000;

// The rank, the number of ranks, and where they meet.
using Role = std::tuple<int, int, std::string>;

void Declare(CLI::App& app, Options& options, Role& role) {
  app.option_defaults()->always_capture_default();
  const auto size = [&app](const char* names, uint64_t& bytes,
                           const char* help) {
    app.add_option(names, bytes, help)
        ->transform(CLI::AsSizeValue(false).description(""))
        ->check(CLI::Range(uint64_t{0}, kMaxBytes).description(""))
        ->type_name("SIZE");
  };
  const auto number = [&app](const char* names, auto& value, int least,
                             const char* help) {
    app.add_option(names, value, help)
        ->check(CLI::Range(least, 1 << 20).description(""));
  };
  size("-b,--minbytes", options.min_bytes, "The first size, such as 8 or 64K");
  size("-e,--maxbytes", options.max_bytes, "The last size");
  size("-i,--stepbytes", options.step_bytes, "What each size adds to the last");
  number("-f,--stepfactor", options.step_factor, 1, "Or what it multiplies by");
  number("-g,--ngpus", options.ranks, 1,
         "Ranks to start, a process each; by default one for each GPU");
  number("-n,--iters", options.iterations, 1, "Timed calls at each size");
  number("-w,--warmup_iters", options.warmups, 0, "Calls before those");
  number("-r,--root", options.root, 0, "A broadcast's root");
  number("-T,--timeout", options.timeout_seconds, 1,
         "Seconds to wait for a peer");
  app.add_option("-c,--check", options.check,
                 "Whether to check results: 0 or 1");
  app.add_option("-d,--datatype", options.type, "The elements' type")
      ->check(CLI::IsMember({"half", "bfloat16", "float", "double", "int8",
                             "uint8", "int32", "uint32", "int64", "uint64"}));
  app.add_option("-o,--op", options.op, "The reduction")
      ->check(CLI::IsMember({"sum", "min", "max"}));
  app.add_option("--collective", options.collective, "What to time")
      ->check(CLI::IsMember({"all_reduce", "all_gather", "reduce_scatter",
                             "broadcast", "alltoall"}));
  app.add_option("--buffers", options.buffers, "The kinds to compare")
      ->delimiter(',')
      ->check(CLI::IsMember({"plain", "registered", "symmetric"}));
  app.add_flag("--host", options.host, "Use host memory and Gloo");
  app.add_flag("--json", options.json, "Report as JSON");
  app.add_option("--dir", options.directory,
                 "The daemon's directory (or GPUMEMD_DIR)");
  app.add_option("--as-rank", role)->group("");
  AddDescriptionFlag(app);
}

// Gives the one size that was named to both ends, if the other is in its way.
absl::Status SettleSizes(const CLI::App& app, Options& options) {
  if (app.count("-e") == 0) {
    options.max_bytes = std::max(options.max_bytes, options.min_bytes);
  } else if (app.count("-b") == 0) {
    options.min_bytes = std::min(options.max_bytes, options.min_bytes);
  }
  if (options.min_bytes > options.max_bytes) {
    return absl::InvalidArgumentError("-b is above -e; swap them");
  }
  if (options.step_factor == 1 &&
      options.max_bytes - options.min_bytes >= kMaxSteps * options.step_bytes) {
    return absl::InvalidArgumentError("too many sizes; give -f 2, or raise -i");
  }
  return absl::OkStatus();
}

absl::Status CheckMachine(const Options& options, int local_ranks) {
  const int gpus = Device::GpuCount();
  if (!options.host && gpus == 0) {
    return absl::NotFoundError(
        "there is no GPU; check nvidia-smi, or give --host");
  }
  if (!options.host && local_ranks > gpus &&
      Environment("NCCL_MULTI_RANK_GPU_ENABLE") != "1") {
    return absl::InvalidArgumentError(
        absl::StrFormat("%d ranks need a GPU each, and there are %d; lower -g",
                        local_ranks, gpus));
  }
  if (std::ranges::count(options.buffers, "plain") ==
      std::ssize(options.buffers)) {
    return absl::OkStatus();
  }
  absl::Status daemon = Client::Connect({options.directory}).status();
  if (daemon.ok()) return daemon;
  return {daemon.code(),
          std::string(daemon.message()) + " (--buffers plain needs no daemon)"};
}

absl::Status RunRank(const Options& options, CommunicatorOptions joining) {
  joining.timeout = absl::Seconds(options.timeout_seconds);
  ASSIGN_OR_RETURN(const Communicator host,
                   Communicator::Create(Device::Host(), joining));
  ASSIGN_OR_RETURN(const Placement place, host.placement());
  const int gpus = std::max(Device::GpuCount(), 1);
  const Device device =
      options.host ? Device::Host() : Device::Gpu(place.intra_rank % gpus);
  RETURN_IF_ERROR(UseDevice(device));
  ASSIGN_OR_RETURN(Communicator group, host.On(device));
  ASSIGN_OR_RETURN(const auto ranks, group.AllGatherBytes(absl::StrFormat(
                                         "Pid %7d on node %d, %s", getpid(),
                                         place.inter_rank, device.ToString())));
  const bool tables = group.rank() == 0 && !options.json;
  if (tables) PrintHeading(options, group.backend(), ranks);
  if (tables && !options.host && place.intra_size > gpus) {
    std::puts("# If these ranks share a GPU, the times mean nothing.");
  }
  std::vector<Sweep> sweeps;
  uint64_t wrong = 0;
  for (const std::string& buffers : options.buffers) {
    ASSIGN_OR_RETURN(sweeps.emplace_back(), RunSweep(group, options, buffers));
    if (tables) PrintSweep(options, sweeps.back());
    wrong += WrongIn(sweeps.back());
  }
  if (tables) PrintComparison(sweeps);
  if (group.rank() == 0 && options.json) {
    PrintJson(options, group.backend(), group.size(), sweeps);
  }
  std::fflush(stdout);
  RETURN_IF_ERROR(group.Barrier());
  if (wrong == 0) return absl::OkStatus();
  return absl::DataLossError(absl::StrFormat("%d elements were wrong", wrong));
}

absl::StatusOr<int> Run(const Options& options, const Role& role, int argc,
                        char** argv) {
  const auto& [rank, size, directory] = role;
  if (size > 0) {
    EndWithParent();
    RETURN_IF_ERROR(RunRank(options, {rank, size, directory}));
    return 0;
  }
  ASSIGN_OR_RETURN(const auto launched, Communicator::OptionsFromLauncher());
  if (launched.size == 1) {
    const int by_default = options.host ? 2 : Device::GpuCount();
    const int ranks = options.ranks > 0 ? options.ranks : by_default;
    RETURN_IF_ERROR(CheckMachine(options, ranks));
    return StartRanks(ranks, argc, argv);
  }
  if (options.ranks > 1) {
    return absl::InvalidArgumentError(
        "under a launcher each process is one rank; leave -g out");
  }
  RETURN_IF_ERROR(CheckMachine(options, 1));
  RETURN_IF_ERROR(RunRank(options, launched));
  return 0;
}

int Complain(const std::string& message, int code) {
  absl::FPrintF(stderr, "gpumemctl bench: %s\n", Printable(message));
  return code;
}

int Main(int argc, char** argv) {
  if (const std::optional<int> code = selftest::RunIfAsked(argc, argv)) {
    return *code;
  }
  CLI::App app("Times a collective on plain, registered and symmetric buffers.",
               "gpumemctl bench");
  Options options;
  Role role;
  Declare(app, options, role);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    return Complain(std::string(error.what()) + "; see --help", kBadUsage);
  }
  if (const absl::Status sizes = SettleSizes(app, options); !sizes.ok()) {
    return Complain(std::string(sizes.message()), kBadUsage);
  }
  const absl::StatusOr<int> code = Run(options, role, argc, argv);
  return code.ok() ? *code
                   : Complain(std::string(code.status().message()), kFailure);
}

}  // namespace
}  // namespace gpumemd::bench

// NOLINTNEXTLINE(bugprone-exception-escape): only on running out of memory.
int main(int argc, char** argv) { return gpumemd::bench::Main(argc, argv); }
