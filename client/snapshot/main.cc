// gpumemd-snapshot: the part of `gpumemctl snapshot`, `restore` and `load` that
// needs the worker, which neither gpumemctl nor the daemon links.

#include <sys/stat.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <atomic>
#include <csignal>
#include <cstdio>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "client/snapshot/identity.h"
#include "gpumemd/load.h"
#include "gpumemd/snapshot.h"
#include "platform/errors.h"
#include "platform/socket.h"
#include "platform/status_macros.h"
#include "platform/text.h"

namespace gpumemd::snapshot {
namespace {

// Where the daemon listens to a process that it has started.
constexpr int kDaemonSocket = 3;

struct Request {
  std::string command;
  std::string pool;
  std::string path;
  std::string tenant;
  std::string device;
  std::string staging = "auto";
  std::string identity;  // Set by the daemon.
  bool json = false;
};

std::atomic<bool> interrupted = false;

bool TellDaemon(const std::string& report) {
  return SendPacket(kDaemonSocket, report.substr(0, 4096)).ok();
}

// Says nothing of a copy that is over within a second.
class ProgressBar {
 public:
  explicit ProgressBar(const Request& request) : request_(request) {}
  ~ProgressBar() {
    if (drawn_) std::fputs("\r\033[K", stderr);
  }

  bool Show(uint64_t done, uint64_t total) {
    if (absl::Now() < next_) return !interrupted;
    next_ = absl::Now() + absl::Milliseconds(on_terminal_ ? 200 : 1000);
    if (!request_.identity.empty()) {
      TellDaemon(absl::StrCat("progress ", done, " ", total));
    } else {
      drawn_ = on_terminal_;
      absl::FPrintF(stderr, "%s%s%s", on_terminal_ ? "\r\033[K" : "",
                    Describe(done, total), on_terminal_ ? "" : "\n");
    }
    return !interrupted;
  }

 private:
  std::string Describe(uint64_t done, uint64_t total) const {
    constexpr uint64_t kWidth = 30;
    if (total == 0) {
      return request_.command == "load" ? "waiting for the pool's writer"
                                        : "waiting for a whole step";
    }
    std::string bar(done * kWidth / total, '#');
    bar.resize(kWidth, '.');
    return absl::StrFormat(
        "%s%s of %s (%d%%)", on_terminal_ ? "[" + bar + "] " : "",
        FormatBytes(done), FormatBytes(total), done * 100 / total);
  }

  const Request& request_;
  const bool on_terminal_ =
      request_.identity.empty() && isatty(STDERR_FILENO) != 0;
  absl::Time next_ = absl::Now() + absl::Seconds(1);
  bool drawn_ = false;
};

absl::StatusOr<Info> Load(Client& client, const Request& request,
                          std::optional<Device> device,
                          const Progress& progress) {
  ASSIGN_OR_RETURN(Pool pool, LoadPool(client, request.pool, request.path,
                                       device, progress));
  ASSIGN_OR_RETURN(const std::vector<Tensor> tensors, pool.ListTensors());
  Info info = {.done = true, .device = pool.device()};
  for (const Tensor& tensor : tensors) info.total_bytes += tensor.bytes();
  return info;
}

absl::StatusOr<Info> Serve(Request& request) {
  if (!request.identity.empty()) {
    RETURN_IF_ERROR(Become(request.identity));
    umask(077);
  }
  const std::vector<std::string> parts =
      absl::StrSplit(request.pool, absl::MaxSplits('/', 3));
  if (parts.size() == 4 && parts[0] == "tenants" && parts[2] == "pools") {
    request.tenant = parts[1];
    request.pool = parts[3];
  }
  ASSIGN_OR_RETURN(Client client, Client::Connect());
  ProgressBar bar(request);
  const Progress progress = std::bind_front(&ProgressBar::Show, &bar);
  if (request.command == "save") {
    return SavePool(
        client, request.pool, request.path,
        {.owner = request.tenant, .progress = progress},
        request.staging == "host" ? Staging::kHost : Staging::kAuto);
  }
  if (!request.tenant.empty()) {
    return absl::InvalidArgumentError(
        "a pool is made for your own tenant; give only its name");
  }
  std::optional<Device> device;
  if (!request.device.empty()) {
    ASSIGN_OR_RETURN(device, Device::Parse(request.device));
  }
  if (request.command == "load") return Load(client, request, device, progress);
  return RestorePool(client, request.pool, request.path, device, progress);
}

std::string Summary(const Request& request, const Info& info) {
  if (request.json) {
    std::string json = absl::StrCat("{\"size_bytes\":", info.total_bytes);
    if (info.step) absl::StrAppend(&json, ",\"step\":", *info.step);
    if (info.device) {
      absl::StrAppend(&json, ",\"device\":\"", info.device->ToString(), "\"");
    } else if (info.step) {
      absl::StrAppend(&json, ",\"repaired\":", info.repaired ? "true" : "false",
                      ",\"staging\":\"host\"");
    }
    return json + "}";
  }
  const std::string what = absl::StrCat(
      info.step ? absl::StrCat("step ", *info.step, " of ") : "",
      Quote(request.pool), " (", FormatBytes(info.total_bytes), ")");
  if (!info.device) {
    return absl::StrCat(
        "Wrote ", what, " to ", Quote(request.path),
        info.repaired ? ", after finishing an interrupted update." : ".");
  }
  return absl::StrCat(
      request.command == "load" ? "Loaded " : "Restored ", what,
      info.step ? " to the host pool " + Quote(request.pool + ".restored") +
                      ". Start the job, with any number of ranks; it loads "
                      "this unless its pools give a whole step."
                : " on " + info.device->ToString() + ".");
}

int Main(int argc, char** argv) {
  Request request;
  CLI::App app("Run `gpumemctl snapshot`, `restore` or `load` instead.");
  app.add_option("COMMAND", request.command)
      ->required()
      ->check(CLI::IsMember({"save", "restore", "load"}));
  app.add_option("POOL", request.pool)->required();
  app.add_option("PATH", request.path)->required();
  app.add_option("--tenant", request.tenant);
  app.add_option("--device", request.device);
  app.add_option("--staging", request.staging);
  app.add_option("--for", request.identity);
  app.add_flag("--json", request.json);
  CLI11_PARSE(app, argc, argv);

  // The first signal lets it remove what it has begun.
  struct sigaction action = {};
  action.sa_handler = [](int) { interrupted = true; };
  action.sa_flags = SA_RESETHAND | SA_RESTART;
  for (const int signal : {SIGINT, SIGTERM})
    sigaction(signal, &action, nullptr);
  std::signal(SIGXFSZ, SIG_IGN);

  const absl::StatusOr<Info> info = Serve(request);
  if (!request.identity.empty()) {
    TellDaemon(info.ok()
                   ? absl::StrCat("done ", info->total_bytes, " ",
                                  info->step ? absl::StrCat(*info->step) : "")
                   : absl::StrCat("error ", info.status().raw_code(), " ",
                                  info.status().message()));
  } else if (info.ok()) {
    absl::PrintF("%s\n", Summary(request, *info));
  } else {
    absl::FPrintF(stderr, "gpumemctl: %s\n",
                  Printable(MessageOf(info.status())));
  }
  return info.ok() ? 0 : 1;
}

}  // namespace
}  // namespace gpumemd::snapshot

// NOLINTNEXTLINE(bugprone-exception-escape): only on running out of memory.
int main(int argc, char** argv) { return gpumemd::snapshot::Main(argc, argv); }
