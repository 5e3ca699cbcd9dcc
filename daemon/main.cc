#include <sys/prctl.h>
#include <sys/socket.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <cstdio>
#include <filesystem>

#include "daemon/config_file.h"
#include "daemon/devices/agent.h"
#include "daemon/devices/fault_watch.h"
#include "daemon/helper_process.h"
#include "daemon/log.h"
#include "daemon/node/doctor.h"
#include "daemon/predecessor.h"
#include "daemon/serve.h"
#include "daemon/service/tls_files.h"
#include "daemon/standalone_keeper.h"
#include "daemon/store/keeper.h"
#include "platform/directory.h"
#include "platform/errors.h"
#include "platform/process.h"
#include "platform/socket.h"
#include "platform/status_macros.h"
#include "platform/text.h"
#include "proto/command_description.h"

namespace gpumemd {
namespace {

struct Flags {
  std::string directory;
  std::string config;
  bool check_config = false;
  bool take_over = false;
  bool linger = false;
  bool keeper = false;
  bool check_keeper = false;
  // Those of an earlier daemon, in place of `config`.
  std::string last_config;
  bool keepers_config = false;
  bool own_log = false;
  int ready_fd = -1;
  std::string role;
};

absl::Status RunHelper(const Flags& flags) {
  prctl(PR_SET_NAME, ("gpumemd-" + flags.role).c_str());
  if (flags.role == "keeper") {
    return RunKeeper(UniqueFd(kHelperSocket), flags.directory,
                     /*standalone=*/false, {});
  }
  if (flags.role == "doctor") {
    const bool written = DiagnoseWithoutDaemon(flags.directory)
                             .SerializeToFileDescriptor(kHelperSocket);
    return written ? absl::OkStatus() : ErrnoError("answer gpumemctl");
  }
  EndAddressSpaceWithProcess();
  // It ends with the daemon, whose terminal it shares.
  for (const int signal : {SIGHUP, SIGINT}) std::signal(signal, SIG_IGN);
  (flags.role == "watch" ? RunFaultWatcher : RunAgent)(kHelperSocket);
  return absl::OkStatus();
}

absl::StatusOr<Config> ConfigOf(const Flags& flags, bool reload = false) {
  if (flags.config.empty()) return Config();
  std::error_code ignored;
  // As while an editor writes it. Taking that would lift every quota.
  if (reload && std::filesystem::file_size(flags.config, ignored) == 0) {
    return absl::InvalidArgumentError(
        Quote(flags.config) +
        " is empty; for the defaults, leave a comment in it");
  }
  ASSIGN_OR_RETURN(Config config, LoadConfig(flags.config));
  if (config.admin_tcp) RETURN_IF_ERROR(CheckTlsFiles(*config.admin_tcp));
  return config;
}

absl::Status CheckConfig(const Flags& flags) {
  ASSIGN_OR_RETURN(const Config config, ConfigOf(flags));
  std::fputs(FormatConfig(config).c_str(), stdout);
  return absl::OkStatus();
}

absl::Status Run(Flags flags) {
  if (!flags.role.empty()) return RunHelper(flags);
  if (flags.check_config) return CheckConfig(flags);
  const std::string directory = DirectoryToServe(flags.directory);
  if (flags.check_keeper) return CheckStandaloneKeeper(directory);
  if (flags.keeper) {
    return RunStandaloneKeeper(directory, flags.take_over, flags.linger);
  }
  if (flags.keepers_config) {
    flags.last_config =
        ConfigOfPredecessor(directory).value_or(flags.last_config);
  }
  if (!flags.last_config.empty()) {
    flags.config = flags.last_config;
    Log(LogLevel::kWarning, "CONFIG_INHERITED", "",
        "using the last daemon's --config " + Quote(flags.config));
  }
  UniqueFd ready(flags.ready_fd);
  bool loaded = false;
  return Serve(
      {.directory = directory,
       .load_config =
           [&] { return ConfigOf(flags, std::exchange(loaded, true)); },
       .config_path = flags.config,
       .take_over = flags.take_over,
       .linger = flags.linger,
       .own_log = flags.own_log,
       .on_ready =
           [&] {
             if (ready.valid()) SendPacket(ready.get(), "ready").IgnoreError();
             ready.Reset();
           }});
}

int Main(int argc, char** argv) {
  CLI::App app("Serves GPU and host memory to the processes of this node.",
               "gpumemd");
  Flags flags;
  app.set_version_flag("--version", GPUMEMD_VERSION);
  app.add_option("--dir", flags.directory,
                 "Directory for the sockets and the ledger (or GPUMEMD_DIR)");
  app.add_option("--config", flags.config, "TOML file, read again on SIGHUP")
      ->type_name("FILE");
  app.add_flag("--check-config", flags.check_config,
               "Check --config, print the settings that it comes to, and exit");
  app.add_flag("--takeover", flags.take_over,
               "Take the pools over from the daemon, or keeper, that runs");
  app.add_flag("--linger", flags.linger,
               "Once taken over from, wait for SIGTERM instead of exiting");
  app.add_flag("--keeper", flags.keeper,
               "Run only the keeper, which holds the pools between daemons");
  app.add_flag("--check-keeper", flags.check_keeper,
               "Exit with 0 if a --keeper in this container holds the pools");
  // For gpumemctl and for the daemon's own children.
  app.add_option("--last-config", flags.last_config)->group("");
  app.add_flag("--keepers-config", flags.keepers_config)->group("");
  app.add_flag("--own-log", flags.own_log)->group("");
  app.add_option("--ready-fd", flags.ready_fd)->group("");
  app.add_option("--role", flags.role)
      ->check(CLI::IsMember({"agent", "doctor", "keeper", "watch"}))
      ->group("");
  AddDescriptionFlag(app);
  CLI11_PARSE(app, argc, argv);
  if (std::error_code ignored; !flags.config.empty()) {
    flags.config = std::filesystem::absolute(flags.config, ignored);
  }

  const absl::Status status = Run(std::move(flags));
  if (status.ok()) return 0;
  std::fprintf(stderr, "gpumemd: %s\n", MessageOf(status).c_str());
  return 1;
}

}  // namespace
}  // namespace gpumemd

// NOLINTNEXTLINE(bugprone-exception-escape): only on running out of memory.
int main(int argc, char** argv) { return gpumemd::Main(argc, argv); }
