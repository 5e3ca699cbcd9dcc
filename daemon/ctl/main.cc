#include <unistd.h>

#include <CLI/CLI.hpp>
#include <cerrno>
#include <clocale>
#include <cstdio>
#include <cstring>
#include <functional>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "daemon/ctl/admin_client.h"
#include "daemon/ctl/commands.h"
#include "daemon/ctl/lifecycle.h"
#include "daemon/ctl/selftest.h"
#include "platform/directory.h"
#include "platform/errors.h"
#include "platform/files.h"
#include "platform/text.h"
#include "proto/command_description.h"

namespace gpumemd {
namespace {

constexpr int kFailure = 1;
constexpr int kBadUsage = 2;

constexpr char kDeviceHelp[] =
    "host, a GPU's UUID or its start, or nvidia-smi's index";

// For what needs the worker, which this program does not link. Returns only if
// `program` cannot be run.
absl::Status Become(const std::string& program, const Arguments& given,
                    std::vector<std::string> words) {
  if (given.json) words.emplace(words.begin(), "--json");
  words.insert(words.begin(), ProgramDirectory() + "/" + program);
  setenv("GPUMEMD_DIR", given.directory.c_str(), 1);
  std::vector<char*> arguments;
  arguments.reserve(words.size() + 1);
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  execv(arguments[0], arguments.data());
  return absl::NotFoundError(absl::StrFormat(
      "cannot run %s: %s; it is built and installed with the worker", words[0],
      std::strerror(errno)));
}

// Fails only for a daemon that is silent. A tenant cannot reach admin.sock.
absl::Status RequireAnswer(const std::string& directory) {
  const absl::StatusOr<AdminClient> client = AdminClient::Connect(directory);
  if (!client.ok()) return absl::OkStatus();
  absl::Status status = client->Call<v1::Node>(v1::GetNodeRequest()).status();
  return absl::IsDeadlineExceeded(status) ? status : absl::OkStatus();
}

class CommandLine {
 public:
  CommandLine() {
    app_.require_subcommand(0, 1)->fallthrough();
    app_.set_version_flag("--version", GPUMEMD_VERSION);
    app_.add_option("--dir", directory_,
                    "The daemon's directory (or GPUMEMD_DIR)");
    app_.add_flag("--json", arguments_.json, "Report as JSON");
    AddLifecycle();
    AddReports();
    AddPoolChanges();
    AddNodeChanges();
    AddSnapshots();
    AddBench();
    AddSelfTest();
    AddDescriptionFlag(app_);
  }

  int Run(int argc, char** argv) {
    try {
      app_.parse(argc, argv);
    } catch (const CLI::Success& request) {
      return app_.exit(request);
    } catch (const CLI::ParseError& error) {
      Complain(std::string(error.what()) + "; see --help");
      return kBadUsage;
    }
    if (chosen_ == nullptr) {
      std::fputs(app_.help().c_str(), stderr);
      return kBadUsage;
    }
    arguments_.directory = DirectoryToReach(directory_);
    absl::Status status = chosen_(arguments_);
    if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) {
      status.Update(absl::DataLossError("cannot write to standard output"));
    }
    if (status.ok()) return 0;
    Complain(MessageOf(status));
    return kFailure;
  }

 private:
  using Command = std::function<absl::Status(const Arguments&)>;

  static void Complain(const std::string& message) {
    std::vector<std::string> lines = absl::StrSplit(message, '\n');
    for (std::string& line : lines) line = Printable(line);
    absl::FPrintF(stderr, "gpumemctl: %s\n", absl::StrJoin(lines, "\n"));
  }

  CLI::App& Add(const char* name, const char* help, const Command& command) {
    CLI::App* added = app_.add_subcommand(name, help);
    added->footer("Every command takes --dir DIRECTORY and --json.");
    return *added->callback([this, command] { chosen_ = command; });
  }

  template <typename Names>
  CLI::App& WithPool(CLI::App& command, Names& names) {
    command.add_option("POOL", names, "Its name, or tenants/TENANT/pools/NAME")
        ->required();
    command.add_option("--tenant", arguments_.tenant,
                       "Its tenant, if several have a pool of that name");
    return command;
  }

  void AddTimeout(CLI::App& command) {
    command
        .add_option("--timeout", arguments_.timeout,
                    "How long holders have to consent")
        ->capture_default_str();
  }

  void AddLabels(CLI::App& command, const char* help) {
    command.add_option("--label", arguments_.labels, help)
        ->type_name("KEY=VALUE")
        ->allow_extra_args(false);
  }

  void AddLifecycle() {
    CLI::App& up =
        Add("up", "Start a daemon in the background", [this](const Arguments&) {
          up_.directory = DirectoryToServe(directory_);
          up_.json = arguments_.json;
          return Up(up_);
        });
    up.add_option("--config", up_.config,
                  "Its TOML file, if not that of the daemon it succeeds")
        ->type_name("FILE");
    up.add_flag("--takeover", up_.take_over,
                "Replace a running daemon, keeping its pools");
    Add("down", "Stop the daemon and free its memory",
        [](const Arguments& given) {
          return Down(given.directory, given.force, given.json);
        })
        .add_flag("--force", arguments_.force,
                  "Go ahead although pools would be lost");
  }

  void AddReports() {
    Add("status", "Show devices, tenants, pools and their holders", Status);
    CLI::App& top = Add("top", "Show the status, and keep it fresh", Top);
    top.add_option("--interval", arguments_.interval, "Time between frames")
        ->capture_default_str();
    top.add_option("--count", arguments_.count,
                   "Stop after this many frames (1 unless on a terminal)")
        ->check(CLI::Range(1, 1'000'000'000).description(""));
    CLI::App& pools =
        Add("pools", "List the pools, with each job's newest safe step", Pools);
    pools.add_option("--tenant", arguments_.tenant, "Only this tenant's");
    pools.add_option("--device", arguments_.device, "Only this device's");
    AddLabels(pools, "Only those with this label");
    WithPool(Add("tensors", "List a pool's tensors", Tensors), arguments_.pool);
    Add("events", "List the latest events", Events)
        .add_flag("-f,--follow", arguments_.follow, "Then wait for more");
    Add("doctor", "Check the driver, NCCL, limits and permissions", Doctor);
    Add("names", "For shell completion", Names)
        .group("")
        ->add_option("KIND", arguments_.kind)
        ->required()
        ->check(CLI::IsMember({"devices", "pools", "tenants"}));
  }

  void AddPoolChanges() {
    CLI::App& create = Add("create", "Create an empty, durable pool", Create);
    create.add_option("NAME", arguments_.pool, "Its name")->required();
    create.add_option("--device", arguments_.device, kDeviceHelp);
    create.add_option("--tenant", arguments_.tenant, "Its owner, if not yours");
    AddLabels(create, "A label for it");
    create
        .add_option("--share", arguments_.shared_with,
                    "Another tenant that may read it, or * for all")
        ->allow_extra_args(false);
    create.add_option("--ttl", arguments_.ttl,
                      "Delete it after this long without a holder");

    WithPool(Add("delete", "Delete pools, or all the pools of a job", Delete),
             arguments_.pools)
        .add_flag("--force", arguments_.force,
                  "Free the name although processes hold the pool");

    Add("drop-orphans", "Free the memory that no record explains", DropOrphans);

    CLI::App& sleep = WithPool(
        Add("sleep", "Move a pool to host memory", Sleep), arguments_.pool);
    sleep.add_flag("--discard", arguments_.discard,
                   "Drop its contents instead");
    AddTimeout(sleep);
    WithPool(Add("wake", "Bring a pool back to its device", Wake),
             arguments_.pool);
  }

  void AddNodeChanges() {
    CLI::App& quota = Add("quota", "Show the quotas, or change one", Quota);
    quota.add_option("TENANT", arguments_.tenant, "Its name, or uid-N");
    quota.add_option("DEVICE", arguments_.device, kDeviceHelp);
    quota.add_option("SIZE", arguments_.size, "Such as 8GiB or 50%");
    quota.add_flag("--reset", arguments_.reset,
                   "Return to the configuration's quota");

    CLI::App& drain =
        Add("drain", "Empty a GPU, so that it can be reset", Drain);
    drain.add_option("DEVICE", arguments_.device, kDeviceHelp)->required();
    drain.add_flag("--undo", arguments_.undo, "Put it back in service");
    AddTimeout(drain);

    Add("vacate", "Move the pools that no process holds off GPUs", Vacate)
        .add_option("DEVICE", arguments_.devices,
                    "A GPU's UUID or nvidia-smi's index; by default all");
  }

  void AddSnapshots() {
    const auto run = [this](const char* verb) {
      return [this, verb](const Arguments& given) -> absl::Status {
        RETURN_IF_ERROR(RequireAnswer(given.directory));
        return Become("gpumemd-snapshot", given,
                      {verb, "--tenant", given.tenant, "--device", given.device,
                       "--staging", staging_, "--", given.pool, path_});
      };
    };
    CLI::App& snapshot = WithPool(
        Add("snapshot", "Write a pool, or a job's last step, as safetensors",
            run("save")),
        arguments_.pool);
    snapshot.add_option("PATH", path_, "The file to write")->required();
    snapshot
        .add_option("--staging", staging_,
                    "Where a job's step is copied first; auto tries its GPU")
        ->check(CLI::IsMember({"auto", "host"}))
        ->capture_default_str();

    CLI::App& restore =
        Add("restore", "Bring back a pool or a job from its snapshot",
            run("restore"));
    restore.add_option("NAME", arguments_.pool, "Its name here")->required();
    restore.add_option("PATH", path_, "The snapshot")->required();
    restore.add_option("--device", arguments_.device,
                       "For a plain pool: host, cuda:N or a GPU's UUID");

    CLI::App& load =
        Add("load", "Make a durable pool of a model's safetensors files",
            run("load"));
    load.add_option("NAME", arguments_.pool, "The pool's name")->required();
    load.add_option("PATH", path_,
                    "A file, an index of shards, or their folder")
        ->required();
    load.add_option("--device", arguments_.device,
                    "host, cuda:N or a GPU's UUID; by default the first GPU");
  }

  void AddBench() {
    Add("bench", "Time collectives on plain, registered and symmetric buffers",
        [this](const Arguments& given) {
          return Become("gpumemd-bench", given,
                        app_.get_subcommand("bench")->remaining());
        })
        .fallthrough(false)
        ->prefix_command()
        ->set_help_flag();
  }

  void AddSelfTest() {
    CLI::App& test =
        Add("selftest", "Try pools, copies, collectives and a killed job",
            [this](const Arguments& given) -> absl::Status {
              ASSIGN_OR_RETURN(auto words, SelfTestArguments(self_test_));
              RETURN_IF_ERROR(RequireAnswer(given.directory));
              return Become("gpumemd-bench", given, std::move(words));
            });
    DeclareSelfTest(test, self_test_);
  }

  CLI::App app_{"Starts, inspects and stops gpumemd.", "gpumemctl"};
  std::string directory_;
  std::string path_;
  std::string staging_ = "auto";
  Arguments arguments_;
  UpOptions up_;
  SelfTestOptions self_test_;
  Command chosen_;
};

}  // namespace
}  // namespace gpumemd

// NOLINTNEXTLINE(bugprone-exception-escape): only on running out of memory.
int main(int argc, char** argv) {
  // Names are UTF-8 whatever the locale, and tables need their widths.
  std::setlocale(LC_CTYPE, "C.UTF-8");
  return gpumemd::CommandLine().Run(argc, argv);
}
