// status and top: the whole node on one screen.
#include <sys/ioctl.h>

#include <algorithm>
#include <cstdio>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "daemon/ctl/commands.h"
#include "daemon/ctl/display.h"
#include "daemon/ctl/lookup.h"
#include "daemon/ctl/tables.h"
#include "daemon/orphan_words.h"
#include "daemon/quantities.h"
#include "platform/errors.h"
#include "platform/text.h"
#include "proto/times.h"

namespace gpumemd {
namespace {

// Of pools, and of processes.
constexpr size_t kMostRows = 20;

std::string Heading(const v1::Node& node) {
  std::string text = absl::StrFormat(
      "gpumemd %s in %s, process %d, up %s\n"
      "%d pool(s), %d of %d segments, %d client(s); kept through a restart by "
      "%s\n",
      node.version(), node.directory(), node.pid(),
      FormatAge(absl::Now() - FromProto(node.start_time())), node.pool_count(),
      node.segment_count(), node.segment_limit(), node.client_count(),
      node.keeper_pid() > 0
          ? absl::StrFormat("the keeper, process %d", node.keeper_pid())
          : node.descriptor_store());
  text += GpuTroubles(node);
  if (!node.awaits_gpus() && !node.no_gpu_reason().empty()) {
    text += "no GPU is served: " + Printable(node.no_gpu_reason()) + "\n";
  }
  for (const std::string& pool : node.lost_pools()) {
    text += "lost before this daemon started: " + Printable(pool) + "\n";
  }
  if (node.has_orphans()) text += OrphansInWords(node.orphans()) + "\n";
  return text;
}

std::string LargestPools(const v1::ListPoolsResponse& list) {
  std::vector<const v1::Pool*> pools(list.pools().pointer_begin(),
                                     list.pools().pointer_end());
  std::ranges::stable_sort(pools, std::greater(), [](const v1::Pool* pool) {
    return std::pair(!pool->suspect().empty(), pool->size_bytes());
  });
  if (pools.size() <= kMostRows) return PoolTable(pools);
  return PoolTable(std::span(pools).first(kMostRows)) +
         absl::StrFormat("and %d more; see `gpumemctl pools`\n",
                         pools.size() - kMostRows);
}

absl::StatusOr<std::string> Frame(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const AdminClient client,
                   AdminClient::Connect(arguments.directory));
  ASSIGN_OR_RETURN(const auto node,
                   client.Call<v1::Node>(v1::GetNodeRequest()));
  ASSIGN_OR_RETURN(const auto devices, ListDevices(client));
  ASSIGN_OR_RETURN(const auto tenants, client.List<v1::ListTenantsResponse>(
                                           v1::ListTenantsRequest()));
  ASSIGN_OR_RETURN(const auto pools, ListPools(client, ""));
  if (arguments.json) {
    return absl::StrFormat(R"({"node":%s,"devices":%s,"tenants":%s,"pools":%s})"
                           "\n",
                           ToJson(node), JsonArray(devices.devices()),
                           JsonArray(tenants.tenants()),
                           JsonArray(pools.pools()));
  }
  std::vector<std::string> parts = {Heading(node), DeviceTable(devices)};
  if (!tenants.tenants().empty()) parts.push_back(TenantTable(tenants));
  if (!pools.pools().empty()) parts.push_back(LargestPools(pools));
  parts.push_back(ProcessTable(pools, kMostRows));
  std::erase(parts, "");
  return absl::StrJoin(parts, "\n");
}

// Draws over the last frame, and leaves out what does not fit.
void Redraw(const std::string& frame) {
  std::vector<std::string> lines = absl::StrSplit(frame, '\n');
  if (winsize size{};
      ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_row > 0) {
    lines.resize(std::min<size_t>(lines.size(), size.ws_row));
  }
  // Home and no wrapping; clear each line's rest; clear below and wrap again.
  absl::PrintF("\x1b[H\x1b[?7l%s\x1b[J\x1b[?7h",
               absl::StrJoin(lines, "\x1b[K\n"));
}

}  // namespace

absl::Status Status(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const std::string frame, Frame(arguments));
  absl::PrintF("%s", frame);
  return absl::OkStatus();
}

absl::Status Top(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const absl::Duration interval,
                   ParseDuration(arguments.interval));
  if (interval < absl::Milliseconds(10) || interval > absl::Hours(24)) {
    return absl::InvalidArgumentError(
        "--interval must lie between 10ms and 1d");
  }
  const bool screen = isatty(STDOUT_FILENO) != 0 && !arguments.json;
  const int count = arguments.count > 0 || screen ? arguments.count : 1;
  for (int64_t shown = 0; count == 0 || shown < count; ++shown) {
    if (shown > 0) absl::SleepFor(interval);
    const absl::StatusOr<std::string> frame = Frame(arguments);
    // On a screen, it sits out a restart of the daemon.
    if (shown == 0 || !screen) RETURN_IF_ERROR(frame.status());
    if (screen) {
      Redraw(frame.value_or(Printable(MessageOf(frame.status())) + "\n"));
    } else {
      absl::PrintF("%s%s", shown > 0 && !arguments.json ? "\n" : "", *frame);
    }
    std::fflush(stdout);
  }
  return absl::OkStatus();
}

}  // namespace gpumemd
