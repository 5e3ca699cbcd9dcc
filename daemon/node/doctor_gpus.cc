// The doctor's checks of the driver, NCCL and the GPUs.
#include <algorithm>
#include <cerrno>
#include <map>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "daemon/node/doctor_checks.h"
#include "platform/directory.h"
#include "platform/errors.h"
#include "platform/text.h"

namespace gpumemd {
namespace {

struct Examined {
  Backend* gpu = nullptr;
  absl::StatusOr<Capabilities> probe;
};

// The GPUs that have each complaint, so that eight alike make one line.
// `complain` returns nothing for a GPU that is well.
template <typename Complain>
std::vector<std::string> Complaints(std::span<const Examined> gpus,
                                    Complain complain) {
  std::map<std::string, std::vector<std::string>> grouped;
  for (const Examined& examined : gpus) {
    grouped[complain(examined)].push_back(examined.gpu->info().id);
  }
  grouped.erase("");
  std::vector<std::string> lines;
  lines.reserve(grouped.size());
  for (const auto& [complaint, ids] : grouped) {
    lines.push_back(
        ids.size() == gpus.size()
            ? complaint
            : absl::StrFormat("%s: %s", absl::StrJoin(ids, ", "), complaint));
  }
  return lines;
}

bool LacksNccl(const Examined& examined) {
  return absl::StrContains(examined.probe.status().message(),
                           "GPUMEMD_NCCL_LIBRARY");
}

void CheckVersions(const Capabilities& found, Findings& findings) {
  constexpr int kWindowsSince = 22703;
  findings.Ok("driver",
              absl::StrFormat("supports CUDA %d.%d", found.cuda_version / 1000,
                              found.cuda_version % 1000 / 10));
  const int nccl = found.nccl_version;
  const std::string version = absl::StrFormat("NCCL %d.%d.%d", nccl / 10000,
                                              nccl % 10000 / 100, nccl % 100);
  if (nccl >= kWindowsSince) return findings.Ok("nccl", version);
  findings.Warn("nccl", version + " allocates, but has no symmetric windows",
                "give the daemon and its clients NCCL 2.27.3 or later");
}

void CheckAllocation(std::span<const Examined> gpus, Findings& findings) {
  const auto no_vmm = Complaints(gpus, [](const Examined& examined) {
    return examined.gpu->info().supports_vmm
               ? ""
               : "cannot export memory as a descriptor";
  });
  for (const std::string& line : no_vmm) {
    findings.Fail("vmm", line,
                  "use a GPU and driver with CUDA's virtual memory management; "
                  "on a vGPU, enable unified memory");
  }
  if (no_vmm.empty()) findings.Ok("vmm", "memory can be exported and mapped");

  const auto failures = Complaints(gpus, [](const Examined& examined) {
    return MessageOf(examined.probe.status());
  });
  if (std::ranges::all_of(gpus, LacksNccl)) {
    const std::string& line = failures.front();
    return findings.Fail("nccl", line.substr(0, line.rfind("; ")),
                         "install NCCL, and start the daemon with "
                         "GPUMEMD_NCCL_LIBRARY set to its libnccl.so.2");
  }
  for (const std::string& line : failures) {
    findings.Fail("allocation", line,
                  "see whether nvidia-smi shows the GPU full or faulty; if "
                  "faulty, drain and reset it");
  }
  if (!failures.empty()) return;
  findings.Ok("allocation",
              absl::StrFormat("ncclMemAlloc works on %d GPU(s)", gpus.size()));
}

void CheckSharing(std::span<const Examined> gpus, Findings& findings) {
  const auto no_fabric = Complaints(gpus, [](const Examined& examined) {
    if (!examined.probe.ok())
      return std::string("not tried, as nothing could be allocated");
    const absl::Status& fabric = examined.probe->fabric;
    return fabric.ok() ? ""
                       : "descriptors are used instead: " + MessageOf(fabric);
  });
  const std::string channels = DriverFilePrefix() + "-caps-imex-channels";
  const std::string hint =
      access(channels.c_str(), F_OK) == 0 ? "" : "; there is no " + channels;
  for (const std::string& line : no_fabric) {
    findings.Warn("fabric", line + hint,
                  "none is needed within one node; on NVLink that spans nodes, "
                  "run nvidia-imex and give daemon and clients one channel");
  }
  if (no_fabric.empty()) findings.Ok("fabric", "fabric handles are exported");

  const auto no_multicast = Complaints(gpus, [](const Examined& examined) {
    return examined.gpu->info().supports_multicast
               ? ""
               : "not offered, so NCCL cannot reduce in the switch (NVLS)";
  });
  for (const std::string& line : no_multicast) {
    findings.Warn("multicast", line,
                  "none, unless the node has Hopper or later GPUs on an "
                  "NVSwitch; then start nvidia-fabricmanager");
  }
  if (no_multicast.empty()) findings.Ok("multicast", "offered (NVLS)");
}

void CheckNvml(std::span<const Examined> gpus, Findings& findings) {
  const std::string remedy =
      "let the daemon load libnvidia-ml.so.1 and see the GPUs' device files; "
      "in a container, set NVIDIA_DRIVER_CAPABILITIES=compute,utility";
  const auto unenforced = Complaints(gpus, [](const Examined& examined) {
    return examined.gpu->device_file().empty()
               ? "not enforced, as the GPU's device file is unknown; a client "
                 "can get memory on a GPU that is not its own"
               : "";
  });
  for (const std::string& line : unenforced) {
    findings.Warn("assignment", line, remedy);
  }
  if (unenforced.empty()) {
    findings.Ok("assignment", "a client gets only GPUs that it can open");
  }
  const auto unwatched = Complaints(gpus, [](const Examined& examined) {
    return MessageOf(WithContext(examined.gpu->fault_watch_status(),
                                 "Xid and ECC errors go unseen"));
  });
  for (const std::string& line : unwatched)
    findings.Warn("faults", line, remedy);
  if (unwatched.empty())
    findings.Ok("faults", "Xid and ECC errors are watched");
}

}  // namespace

void ExplainNoGpu(const MissingGpus& missing, Findings& findings) {
  const std::string& reason = missing.reason;
  const std::string finding =
      "only host memory is served: " +
      (reason.empty() ? "the driver shows no GPU" : reason);
  const std::string control = DriverFilePrefix() + "ctl";
  if (access(control.c_str(), R_OK | W_OK) != 0 && errno != ENOENT) {
    findings.Fail("driver", finding,
                  "let the daemon's user open " + Quote(control) +
                      "; often its group is video");
  } else if (missing.awaited) {
    findings.Fail("driver", finding,
                  "mend that; a daemon keeps its pools and keeps trying, and "
                  "is not ready "
                  "meanwhile. To serve only host memory, start it with "
                  "CUDA_VISIBLE_DEVICES empty");
  } else {
    findings.Warn("driver", finding,
                  "for GPU pools, use a build with CUDA and NVIDIA's driver "
                  "535 or later, check nvidia-smi, and restart the daemon");
  }
}

void ExplainUnserved(const MissingGpus& missing, Findings& findings) {
  for (const std::string& line : missing.unserved) {
    const size_t split = line.find("; ");
    findings.Warn("gpus", line.substr(0, split), line.substr(split + 2));
  }
}

void CheckGpus(std::span<Backend* const> gpus, Findings& findings) {
  if (gpus.empty()) return;
  std::vector<Examined> examined;
  for (Backend* gpu : gpus) examined.push_back({gpu, gpu->Probe()});
  const auto working = std::ranges::find_if(
      examined, [](const Examined& gpu) { return gpu.probe.ok(); });
  if (working != examined.end()) {
    CheckVersions(*working->probe, findings);
  } else {
    findings.Ok("driver", absl::StrFormat("shows %d GPU(s)", gpus.size()));
  }
  CheckAllocation(examined, findings);
  CheckSharing(examined, findings);
  CheckNvml(examined, findings);
}

}  // namespace gpumemd
