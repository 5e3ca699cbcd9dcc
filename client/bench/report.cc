// The tables have nccl-tests' columns, and every other line starts with "#", so
// that scripts written for its output read ours.

#include <cstdio>
#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "client/bench/bench.h"
#include "platform/text.h"

namespace gpumemd::bench {
namespace {

bool Reduces(const Options& options) {
  return options.collective.find("reduce") != std::string::npos;
}

std::string Cells(const std::optional<Timing>& timing) {
  constexpr char kRow[] = "  %9s  %7s  %7s  %6s";
  if (!timing) return absl::StrFormat(kRow, "N/A", "N/A", "N/A", "N/A");
  return absl::StrFormat(
      kRow, absl::StrFormat("%.2f", timing->microseconds),
      absl::StrFormat("%.2f", timing->algorithm_bandwidth),
      absl::StrFormat("%.2f", timing->bus_bandwidth),
      timing->wrong ? std::to_string(*timing->wrong) : "N/A");
}

// Registration helps more collectives out of place than in place.
double Microseconds(const Row& row) {
  return (row.out_of_place ? row.out_of_place : row.in_place)->microseconds;
}

nlohmann::ordered_json ToJson(const std::optional<Timing>& timing) {
  if (!timing) return nullptr;
  nlohmann::ordered_json json = {{"microseconds", timing->microseconds},
                                 {"algbw", timing->algorithm_bandwidth},
                                 {"busbw", timing->bus_bandwidth},
                                 {"wrong", nullptr}};
  if (timing->wrong) json["wrong"] = *timing->wrong;
  return json;
}

}  // namespace

void PrintHeading(const Options& options, const std::string& backend,
                  const std::vector<std::string>& ranks) {
  absl::PrintF("# %s on %s: %d ranks, %d warm-up and %d timed iterations\n",
               options.collective, backend, ranks.size(), options.warmups,
               options.iterations);
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    absl::PrintF("#  Rank %2d %s\n", rank, Printable(ranks[rank]));
  }
  if (options.host) {
    std::puts("# On the host there is nothing to register: expect no gain.");
  }
  std::fflush(stdout);
}

void PrintSweep(const Options& options, const Sweep& sweep) {
  constexpr char kLeft[] = "%s%11s  %12s  %8s  %6s  %6s";
  constexpr char kRight[] = "  %9s  %7s  %7s  %6s";
  const auto twice = [](const std::string& text) { return text + text; };
  absl::PrintF("#\n# %s buffers\n#%78s%35s\n", sweep.buffers, "out-of-place",
               "in-place");
  absl::PrintF(
      "%s%s\n%s%s\n",
      absl::StrFormat(kLeft, "#", "size", "count", "type", "redop", "root"),
      twice(absl::StrFormat(kRight, "time", "algbw", "busbw", "#wrong")),
      absl::StrFormat(kLeft, "#", "(B)", "(elements)", "", "", ""),
      twice(absl::StrFormat(kRight, "(us)", "(GB/s)", "(GB/s)", "")));
  double total = 0;
  int timings = 0;
  for (const Row& row : sweep.rows) {
    absl::PrintF("%12d  %12d  %8s  %6s  %6d%s%s\n", row.bytes, row.count,
                 options.type, Reduces(options) ? options.op : "none",
                 options.collective == "broadcast" ? options.root : -1,
                 Cells(row.out_of_place), Cells(row.in_place));
    for (const auto& timing : {row.out_of_place, row.in_place}) {
      total += timing ? timing->bus_bandwidth : 0;
      timings += timing.has_value();
    }
  }
  absl::PrintF("# Avg bus bandwidth    : %.4g\n", total / timings);
  if (sweep.report) absl::PrintF("# Path on rank 0: %s\n", PathOf(sweep));
  std::fflush(stdout);
}

void PrintComparison(const std::vector<Sweep>& sweeps) {
  if (sweeps.size() < 2) return;
  const Sweep& base = sweeps.front();
  absl::PrintF("#\n# Speed against %s buffers\n#%11s", base.buffers, "size");
  for (const Sweep& sweep : sweeps) absl::PrintF("  %10s", sweep.buffers);
  for (size_t i = 0; i < base.rows.size(); ++i) {
    absl::PrintF("\n#%11d", base.rows[i].bytes);
    for (const Sweep& sweep : sweeps) {
      absl::PrintF("  %9.2fx",
                   Microseconds(base.rows[i]) / Microseconds(sweep.rows[i]));
    }
  }
  std::puts("");
}

void PrintJson(const Options& options, const std::string& backend, int ranks,
               const std::vector<Sweep>& sweeps) {
  nlohmann::ordered_json json = {{"version", 1},
                                 {"collective", options.collective},
                                 {"backend", backend},
                                 {"ranks", ranks},
                                 {"type", options.type}};
  for (const Sweep& sweep : sweeps) {
    auto& entry = json["buffers"][sweep.buffers];
    entry["path"] = PathOf(sweep);
    for (const Row& row : sweep.rows) {
      entry["rows"].push_back({{"bytes", row.bytes},
                               {"count", row.count},
                               {"out_of_place", ToJson(row.out_of_place)},
                               {"in_place", ToJson(row.in_place)}});
    }
  }
  std::puts(json.dump(2).c_str());
}

}  // namespace gpumemd::bench
