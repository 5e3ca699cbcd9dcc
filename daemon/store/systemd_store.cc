#include <fcntl.h>
#include <systemd/sd-daemon.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <optional>

#include "absl/strings/numbers.h"
#include "daemon/store/descriptor_store.h"
#include "platform/errors.h"
#include "platform/files.h"
#include "platform/status_macros.h"

namespace gpumemd {
namespace {

// systemd hands all names back in one environment variable, and Linux starts no
// program with one above 128 KiB. So a name is only the key, in base 90: eight
// digits until the year 2106. This alphabet is a stored format; a later one can
// mark its names with a space.
constexpr absl::string_view kDigits =
    "!#$%&()*+,-./0123456789;<=>?@ABCDEFGHIJKLMNOPQRSTUVWXYZ[]^_`"
    "abcdefghijklmnopqrstuvwxyz{|}~";
constexpr uint64_t kMaxCapacity = 14'336;

std::string NameOf(uint64_t key) {
  std::string name;
  do {
    name.insert(name.begin(), kDigits[key % kDigits.size()]);
    key /= kDigits.size();
  } while (key > 0);
  return name;
}

std::optional<uint64_t> KeyOf(absl::string_view name) {
  uint64_t key = 0;
  for (const char digit : name) {
    key = key * kDigits.size() + kDigits.find(digit);
  }
  return NameOf(key) == name ? std::optional(key) : std::nullopt;
}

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
      if (const std::optional<uint64_t> key = KeyOf(names[i])) {
        inherited_[*key] = std::move(descriptor);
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
      const std::string state = "FDSTORE=1\nFDPOLL=0\nFDNAME=" + NameOf(key);
      RETURN_IF_ERROR(
          Check(sd_pid_notify_with_fds(0, 0, state.c_str(), &descriptor, 1)));
    }
    return AwaitSystemd();
  }

  absl::Status Unpark(std::span<const uint64_t> keys) override {
    for (const uint64_t key : keys) {
      const std::string state = "FDSTOREREMOVE=1\nFDNAME=" + NameOf(key);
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
  return std::make_unique<SystemdStore>(std::min(capacity, kMaxCapacity));
}

}  // namespace gpumemd
