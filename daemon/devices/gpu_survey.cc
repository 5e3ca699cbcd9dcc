#include "daemon/devices/gpu_survey.h"

#include <algorithm>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "daemon/devices/nvml.h"
#include "platform/driver_files.h"
#include "platform/errors.h"
#include "platform/files.h"
#include "platform/local_device.h"

namespace gpumemd {
namespace {

constexpr char kChoice[] = "CUDA_VISIBLE_DEVICES";

// Those that CUDA_VISIBLE_DEVICES names. Like CUDA, this stops at the first
// name that it does not know. It takes numbers for nvidia-smi's.
std::vector<NvmlGpu> Chosen(const std::vector<NvmlGpu>& gpus) {
  if (std::getenv(kChoice) == nullptr) return gpus;
  std::vector<NvmlGpu> chosen;
  const std::string names = Environment(kChoice);
  for (const absl::string_view part : absl::StrSplit(names, ',')) {
    const std::string name(absl::StripAsciiWhitespace(part));
    const auto named = std::ranges::find_if(gpus, [&](const NvmlGpu& gpu) {
      return name == std::to_string(gpu.index) ||
             (name.starts_with("GPU-") && gpu.uuid.starts_with(name));
    });
    if (named == gpus.end()) break;
    chosen.push_back(*named);
  }
  return chosen;
}

// For where NVML does not start, as when the driver's parts do not match.
bool HasDeviceFile() { return !AllGpusAreHidden() && CountGpuFiles() > 0; }

void Describe(const DeviceInfo& info, agent::Gpu& gpu) {
  gpu.set_uuid(info.id);
  gpu.set_model(info.model);
  gpu.set_total_bytes(info.total_bytes);
  gpu.set_granularity(info.granularity);
  gpu.set_supports_vmm(info.supports_vmm);
  gpu.set_supports_multicast(info.supports_multicast);
  gpu.set_device_file(DeviceFileOf(info.id));
  if (const auto index = IndexOf(info.id)) gpu.set_index(*index);
}

}  // namespace

agent::Survey SurveyGpus() {
  agent::Survey survey;
  const bool chosen_by_operator = std::getenv(kChoice) != nullptr;
  const absl::StatusOr<std::vector<NvmlGpu>> listed = ListNvmlGpus();
  std::vector<std::string> whole;
  for (const NvmlGpu& gpu : Chosen(listed.value_or(std::vector<NvmlGpu>()))) {
    if (!gpu.mig) {
      whole.push_back(gpu.uuid);
      continue;
    }
    survey.add_unserved(absl::StrFormat(
        "GPU %d (%s) is in MIG mode, which gpumemd does not support; to serve "
        "it, run `nvidia-smi -i %d -mig 0` and restart the daemon",
        gpu.index, gpu.uuid, gpu.index));
  }
  if (!survey.unserved().empty()) {
    if (whole.empty()) {
      survey.set_no_gpu_reason("every GPU is in MIG mode");
      return survey;
    }
    // CUDA shows no whole GPU to a process that sees a MIG instance.
    setenv(kChoice, absl::StrJoin(whole, ",").c_str(), /*replace=*/1);
  }
  if (const absl::Status& failure = VisibleGpus().status(); !failure.ok()) {
    survey.set_no_gpu_reason(MessageOf(failure));
    survey.set_awaited(!absl::IsUnimplemented(failure) &&
                       (listed.ok() ? !whole.empty() : HasDeviceFile()));
    return survey;
  }
  for (const LocalDevice* device : *VisibleGpus()) {
    Describe(device->info(), *survey.add_gpus());
    std::erase(whole, device->info().id);
  }
  // CUDA and NVML may mean other GPUs by the operator's numbers.
  if (chosen_by_operator) return survey;
  for (const std::string& uuid : whole) {
    survey.add_unserved(uuid +
                        " is listed by NVML but not by CUDA; see nvidia-smi, "
                        "mend or reset it, and restart the daemon");
  }
  return survey;
}

}  // namespace gpumemd
