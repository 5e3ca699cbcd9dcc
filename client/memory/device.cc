#include "gpumemd/device.h"

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "client/memory/local_devices.h"
#include "platform/text.h"

namespace gpumemd {
namespace {

absl::Status NoSuchGpu(std::string_view name) {
  const auto& gpus = VisibleGpus();
  return absl::NotFoundError(absl::StrFormat(
      "there is no device %s: %s; use \"host\", or see `gpumemctl doctor`",
      Quote(name),
      gpus.ok() ? absl::StrFormat("this process sees %d GPU(s), as "
                                  "CUDA_VISIBLE_DEVICES allows",
                                  gpus->size())
                : std::string(gpus.status().message())));
}

}  // namespace

absl::StatusOr<Device> Device::Parse(std::string_view text) {
  const std::string name = absl::AsciiStrToLower(std::string(text));
  if (name == "host" || name == "cpu") return Host();
  if (name == "cuda") return Gpu(0);
  if (int ordinal = 0; name.starts_with("cuda:") &&
                       absl::SimpleAtoi(name.substr(5), &ordinal) &&
                       ordinal >= 0) {
    return Gpu(ordinal);
  }
  if (!name.starts_with("gpu-")) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s names no device; use \"host\", \"cuda:N\" or a GPU's UUID",
        Quote(text)));
  }
  for (int ordinal = 0; ordinal < GpuCount(); ++ordinal) {
    if (absl::EqualsIgnoreCase((*VisibleGpus())[ordinal]->info().id, name)) {
      return Gpu(ordinal);
    }
  }
  return NoSuchGpu(text);
}

int Device::GpuCount() {
  return VisibleGpus().ok() ? static_cast<int>(VisibleGpus()->size()) : 0;
}

absl::StatusOr<LocalDevice*> LocalDeviceOf(Device device) {
  if (device.is_host()) return &HostDevice();
  if (device.ordinal() < 0 || device.ordinal() >= Device::GpuCount()) {
    return NoSuchGpu(device.ToString());
  }
  return (*VisibleGpus())[device.ordinal()];
}

}  // namespace gpumemd
