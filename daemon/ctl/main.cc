#include <CLI/CLI.hpp>
#include <cstdio>

#include "absl/strings/str_format.h"
#include "daemon/ctl/admin_client.h"
#include "daemon/ctl/lifecycle.h"
#include "google/protobuf/util/json_util.h"
#include "platform/directory.h"
#include "platform/errors.h"
#include "platform/text.h"

namespace gpumemd {
namespace {

std::string ToJson(const google::protobuf::Message& message) {
  std::string json;
  (void)google::protobuf::util::MessageToJsonString(message, &json);
  return json;
}

absl::Status Status(const std::string& directory, bool json) {
  ASSIGN_OR_RETURN(const AdminClient client, AdminClient::Connect(directory));
  ASSIGN_OR_RETURN(const auto node,
                   client.Call<v1::Node>(v1::GetNodeRequest()));
  ASSIGN_OR_RETURN(const auto devices, client.List<v1::ListDevicesResponse>(
                                           v1::ListDevicesRequest()));
  if (json) {
    absl::PrintF("{\"node\":%s,%s\n", ToJson(node), ToJson(devices).substr(1));
    return absl::OkStatus();
  }
  absl::PrintF("gpumemd %s, process %d, %d pool(s)\n", node.version(),
               node.pid(), node.pool_count());
  for (const v1::Device& device : devices.devices()) {
    absl::PrintF("%s  %s of %s\n", device.name(),
                 FormatBytes(device.used_bytes()),
                 FormatBytes(device.capacity_bytes()));
  }
  return absl::OkStatus();
}

absl::Status Pools(const std::string& directory, bool json) {
  ASSIGN_OR_RETURN(const AdminClient client, AdminClient::Connect(directory));
  ASSIGN_OR_RETURN(const auto pools,
                   client.List<v1::ListPoolsResponse>(v1::ListPoolsRequest()));
  if (json) {
    absl::PrintF("%s\n",
                 pools.pools().empty() ? "{\"pools\":[]}" : ToJson(pools));
    return absl::OkStatus();
  }
  for (const v1::Pool& pool : pools.pools()) {
    absl::PrintF("%s  %s  %s\n", Printable(pool.name()), pool.device(),
                 FormatBytes(pool.size_bytes()));
  }
  return absl::OkStatus();
}

int Main(int argc, char** argv) {
  CLI::App app("Starts, inspects and stops gpumemd.", "gpumemctl");
  app.require_subcommand(1)->fallthrough();
  std::string directory;
  bool json = false;
  bool force = false;
  bool take_over = false;
  app.add_option("--dir", directory, "The daemon's directory (or GPUMEMD_DIR)");
  app.add_flag("--json", json, "Report as JSON");
  CLI::App* up = app.add_subcommand("up", "Start a daemon in the background");
  up->add_flag("--takeover", take_over,
               "Replace a running daemon, keeping its pools");
  std::string config;
  up->add_option("--config", config, "Its TOML file");
  CLI::App* down =
      app.add_subcommand("down", "Stop the daemon and free its memory");
  down->add_flag("--force", force, "Go ahead although pools would be lost");
  CLI::App* status = app.add_subcommand("status", "Show the node");
  app.add_subcommand("pools", "List the pools");
  CLI11_PARSE(app, argc, argv);

  const std::string reached = DirectoryToReach(directory);
  const absl::Status result =
      up->parsed()       ? Up({DirectoryToServe(directory), take_over, config})
      : down->parsed()   ? Down(reached, force)
      : status->parsed() ? Status(reached, json)
                         : Pools(reached, json);
  if (result.ok()) return 0;
  std::fprintf(stderr, "gpumemctl: %s\n", MessageOf(result).c_str());
  return 1;
}

}  // namespace
}  // namespace gpumemd

// NOLINTNEXTLINE(bugprone-exception-escape): only on running out of memory.
int main(int argc, char** argv) { return gpumemd::Main(argc, argv); }
