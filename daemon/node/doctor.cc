#include "daemon/node/doctor.h"

#include "absl/strings/str_format.h"
#include "daemon/ledger/orphans.h"
#include "daemon/node/doctor_checks.h"
#include "daemon/node/logout.h"
#include "daemon/orphan_words.h"
#include "daemon/store/keeper_address.h"
#include "platform/errors.h"
#include "platform/files.h"
#include "platform/process.h"
#include "platform/text.h"

namespace gpumemd {
namespace {

void CheckStore(Node& node, Findings& findings) {
  const absl::Status mended = node.vault().MendStore();
  const DescriptorStore::Info store = node.vault().store();
  if (!mended.ok()) {
    findings.Fail("store",
                  "no pool would survive a restart: " + MessageOf(mended),
                  "see the daemon's log, and do not restart it meanwhile");
  } else if (store.kind != "keeper") {
    findings.Ok("store",
                absl::StrFormat("systemd holds the pools through a "
                                "restart, with room for %d descriptors",
                                store.capacity));
  } else if (Environment("SYSTEMD_EXEC_PID") == std::to_string(getpid())) {
    findings.Warn("store",
                  "systemd offers no descriptor store, and may end the keeper "
                  "with the daemon",
                  "set FileDescriptorStoreMax= and NotifyAccess=main in the "
                  "unit, and before systemd 254 Environment=FDSTORE= too");
  } else {
    findings.Ok("store", "the keeper holds the pools through a restart");
  }
  if (const absl::Status& file = node.vault().file_status(); !file.ok()) {
    findings.Fail("ledger", MessageOf(file),
                  "mend that; the pools are safe meanwhile, but a reboot or "
                  "`down` would forget changes of quotas and drains");
  }
  if (!node.ledger().orphans().empty()) {
    findings.Warn("orphans", OrphansFound(DescribeOrphans(node.ledger())),
                  kOrphansRemedy);
  }
  if (!node.lost_pools().empty()) {
    findings.Warn("store",
                  absl::StrFormat("%d pool(s) were lost before this daemon "
                                  "started; `gpumemctl status` names them",
                                  node.lost_pools().size()),
                  "load them again, and never end daemon and keeper together");
  }
}

void CheckPools(const Ledger& ledger, Findings& findings) {
  int suspects = 0;
  for (const auto& [id, pool] : ledger.pools()) {
    if (!pool.resource().suspect().empty()) ++suspects;
  }
  if (suspects == 0) return;
  findings.Warn(
      "pools",
      absl::StrFormat("a GPU fault may have damaged %d pool(s); "
                      "`gpumemctl pools` names them",
                      suspects),
      "restart their jobs, which go on from their host copies; delete "
      "the others and load them again; drain and reset the GPU");
}

}  // namespace

void Findings::Add(v1::DiagnoseResponse::Verdict verdict,
                   const std::string& check, const std::string& finding,
                   const std::string& remedy) {
  v1::DiagnoseResponse::Check& added = *response_.add_checks();
  added.set_name(check);
  added.set_verdict(verdict);
  added.set_finding(Printable(finding));
  added.set_remedy(Printable(remedy));
}

v1::DiagnoseResponse Diagnose(Node& node, Node::Lock& lock) {
  Findings findings;
  findings.Ok("daemon",
              absl::StrFormat("gpumemd %s runs in %s as process %d",
                              GPUMEMD_VERSION, node.directory(), getpid()));
  CheckStore(node, findings);
  CheckPools(node.ledger(), findings);
  CheckLimits(node.ledger().total().segments, node.policy().max_segments,
              findings);
  std::vector<Backend*> gpus;
  for (const auto& [device, backend] : node.backends()) {
    if (node.ledger().FindDrain(device) != 0) {
      findings.Warn(
          "drain", device + " is drained, and was not examined",
          "when it is fit, run `gpumemctl drain --undo " + device + "`");
    } else if (device != kHostDevice) {
      gpus.push_back(backend.get());
    }
  }
  const Config config = node.config();
  const uint64_t host_budget = node.policy().host_budget;
  Backend& host = node.backend(kHostDevice);
  const MissingGpus missing = node.missing_gpus();
  const bool serves_gpus = node.serves_gpus();
  return Unlocked(lock, [&] {
    if (const std::string risk = LogoutRisk(); !risk.empty()) {
      findings.Warn("logout", risk, kLogoutRemedy);
    }
    CheckPermissions(node.directory(), config, findings);
    CheckHostMemory(host, host_budget, findings);
    if (!serves_gpus) ExplainNoGpu(missing, findings);
    ExplainUnserved(missing, findings);
    CheckGpus(gpus, findings);
    return findings.response();
  });
}

v1::DiagnoseResponse DiagnoseWithoutDaemon(const std::string& directory) {
  Findings findings;
  if (ConnectToKeeper(directory).ok()) {
    findings.Warn("store", "a keeper runs, and may hold pools",
                  "`gpumemctl up` serves them again; `gpumemctl down --force` "
                  "frees them");
  }
  const Config config;
  CheckLimits(0, Node::SegmentLimit(RaiseDescriptorLimit()), findings);
  CheckPermissions(directory, config, findings);
  const std::unique_ptr<Backend> host = NewHostBackend();
  CheckHostMemory(*host, config.host_budget.Of(host->info().total_bytes),
                  findings);
  const GpuSearch search = FindGpus();
  if (search.backends.empty()) ExplainNoGpu(search.missing, findings);
  ExplainUnserved(search.missing, findings);
  std::vector<Backend*> gpus;
  for (const std::unique_ptr<Backend>& backend : search.backends) {
    backend->SetInService(true);
    backend->OnFault([](const GpuFault&) {});
    gpus.push_back(backend.get());
  }
  CheckGpus(gpus, findings);
  return findings.response();
}

}  // namespace gpumemd
