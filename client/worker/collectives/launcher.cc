// Communicator::OptionsFromLauncher.

#include <unistd.h>

#include <array>
#include <initializer_list>
#include <string>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "client/worker/collectives/tcp.h"
#include "gpumemd/communicator.h"
#include "platform/files.h"
#include "platform/status_macros.h"
#include "platform/text.h"

namespace gpumemd {
namespace {

// The names of a launcher's variables.
struct Launcher {
  const char* rank;
  const char* size;
  const char* local_size;
  // Whether rank 0 is on the first node of the Slurm step, if there is one.
  bool follows_step = false;
};

// Innermost first, since torchrun or mpirun may itself run under srun. A batch
// script has SLURM_NTASKS too, but only srun's tasks have a step.
constexpr std::array<Launcher, 5> kLaunchers = {{
    {"RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
     "OMPI_COMM_WORLD_LOCAL_SIZE"},
    {"MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE"},
    {"PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", true},
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE", true},
}};
constexpr int kDefaultPort = 29500;

absl::StatusOr<int> Number(const char* name) {
  int number = 0;
  const std::string text = Environment(name);
  if (absl::SimpleAtoi(text, &number) && number >= 0) return number;
  return absl::InvalidArgumentError(absl::StrCat(
      name, text.empty() ? " is not set" : " is " + Quote(text),
      "; set it to a whole number, or start the job with its launcher"));
}

std::string FirstOf(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (std::string value = Environment(name); !value.empty()) return value;
  }
  return "";
}

// "gpu[07-09,12]-ib,login" gives "gpu07-ib".
std::string FirstHost(const std::string& list) {
  std::string host;
  for (size_t at = 0; at < list.size() && list[at] != ','; ++at) {
    if (list[at] != '[') {
      host += list[at];
      continue;
    }
    host += list.substr(at + 1, list.find_first_of(",-]", at) - at - 1);
    at = list.find(']', at);
    if (at == std::string::npos) break;
  }
  return host;
}

absl::Status FindRendezvous(const Launcher& launcher,
                            CommunicatorOptions& options) {
  tcp::Endpoint master = {Environment("MASTER_ADDR"), kDefaultPort};
  const std::string slurm_nodes = Environment("SLURM_STEP_NODELIST");
  if (master.host.empty() && !slurm_nodes.empty() && launcher.follows_step) {
    // Steps that share a node get different ports, below the ephemeral ones.
    ASSIGN_OR_RETURN(const int64_t job, Number("SLURM_JOB_ID"));
    const int step = Number("SLURM_STEP_ID").value_or(0);
    master = {FirstHost(slurm_nodes),
              20000 + static_cast<int>((job * 31 + step) % 9000)};
  }
  if (!Environment("MASTER_PORT").empty()) {
    ASSIGN_OR_RETURN(master.port, Number("MASTER_PORT"));
  }
  const bool one_node = Number(launcher.local_size).value_or(0) == options.size;
  // torchrun's own store has MASTER_PORT.
  const bool port_taken = Environment("TORCHELASTIC_USE_AGENT_STORE") == "True";
  if (one_node && (master.host.empty() || port_taken)) {
    std::string job = port_taken ? absl::StrCat(master.port)
                                 : FirstOf({"PMIX_NAMESPACE", "PMI_JOBID",
                                            "OMPI_MCA_ess_base_jobid"});
    if (job.empty()) job = absl::StrCat(getppid());
    absl::StrAppend(&options.name, "-", geteuid(), "-", job.substr(0, 64));
    options.rendezvous_directory = FirstOf({"TMPDIR"});
    if (options.rendezvous_directory.empty()) {
      options.rendezvous_directory = "/tmp";
    }
    return absl::OkStatus();
  }
  if (master.host.empty()) return absl::OkStatus();  // The caller may know.
  if (port_taken) ++master.port;
  options.rendezvous_address = master.ToString();
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<CommunicatorOptions> Communicator::OptionsFromLauncher() {
  // A batch script may export WORLD_SIZE, and leave the rank to srun.
  const Launcher* found = nullptr;
  for (const Launcher& launcher : kLaunchers) {
    if (Environment(launcher.size).empty()) continue;
    const bool has_rank = !Environment(launcher.rank).empty();
    if (has_rank || found == nullptr) found = &launcher;
    if (has_rank) break;
  }
  // Its name leaves out torchrun's restart count, which differs among nodes.
  CommunicatorOptions options;
  if (found == nullptr) return options;
  ASSIGN_OR_RETURN(options.size, Number(found->size));
  if (options.size == 1) return options;
  ASSIGN_OR_RETURN(options.rank, Number(found->rank));
  RETURN_IF_ERROR(FindRendezvous(*found, options));
  return options;
}

}  // namespace gpumemd
