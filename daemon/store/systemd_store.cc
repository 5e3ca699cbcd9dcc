#include <fcntl.h>
#include <systemd/sd-daemon.h>

#include <cerrno>
#include <cstdlib>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "daemon/store/descriptor_store.h"
#include "platform/errors.h"
#include "platform/files.h"
#include "platform/status_macros.h"

namespace gpumemd {
namespace {

constexpr char kNamePrefix[] = "gpumemd-";

absl::Status Check(int result) {
  if (result > 0) return absl::OkStatus();
  errno = result == 0 ? ENOTCONN : -result;
  return ErrnoError("reach systemd's descriptor store");
}

// systemd acknowledges nothing by itself.
absl::Status AwaitSystemd() {
  constexpr uint64_t kTimeoutMicroseconds = 30'000'000;
  return Check(sd_notify_barrier(0, kTimeoutMicroseconds));
}

class SystemdStore final : public DescriptorStore {
 public:
  explicit SystemdStore(uint64_t capacity) : capacity_(capacity) {
    char** names = nullptr;
    const int count = sd_listen_fds_with_names(1, &names);
    for (int i = 0; i < count; ++i) {
      UniqueFd descriptor(SD_LISTEN_FDS_START + i);
      absl::string_view name = names[i];
      uint64_t key = 0;
      if (absl::ConsumePrefix(&name, kNamePrefix) &&
          absl::SimpleAtoi(name, &key)) {
        inherited_[key] = std::move(descriptor);
      }
      std::free(names[i]);
    }
    std::free(static_cast<void*>(names));
  }

  Info info() const override {
    return {.kind = "systemd", .capacity = capacity_};
  }

  absl::StatusOr<std::map<uint64_t, UniqueFd>> Retrieve() override {
    return std::move(inherited_);
  }

  absl::Status Park(const std::map<uint64_t, int>& descriptors) override {
    for (const auto& [key, descriptor] : descriptors) {
      // Without FDPOLL=0, systemd drops a descriptor that reports a hangup.
      const std::string state =
          absl::StrFormat("FDSTORE=1\nFDPOLL=0\nFDNAME=%s%d", kNamePrefix, key);
      RETURN_IF_ERROR(
          Check(sd_pid_notify_with_fds(0, 0, state.c_str(), &descriptor, 1)));
    }
    return AwaitSystemd();
  }

  absl::Status Unpark(std::span<const uint64_t> keys) override {
    for (const uint64_t key : keys) {
      const std::string state =
          absl::StrFormat("FDSTOREREMOVE=1\nFDNAME=%s%d", kNamePrefix, key);
      RETURN_IF_ERROR(Check(sd_notify(0, state.c_str())));
    }
    return AwaitSystemd();
  }

  absl::Status Replace() override {
    return absl::InternalError(
        "systemd's descriptor store does not answer; see `systemctl status`");
  }

  void Dismiss() override {}

 private:
  const uint64_t capacity_;
  std::map<uint64_t, UniqueFd> inherited_;
};

}  // namespace

std::unique_ptr<DescriptorStore> OfferedSystemdStore() {
  // systemd sets FDSTORE to FileDescriptorStoreMax= from version 254. A unit
  // for an earlier one sets it itself.
  uint64_t capacity = 0;
  if (Environment("NOTIFY_SOCKET").empty() ||
      !absl::SimpleAtoi(Environment("FDSTORE"), &capacity) || capacity == 0) {
    return nullptr;
  }
  return std::make_unique<SystemdStore>(capacity);
}

}  // namespace gpumemd
