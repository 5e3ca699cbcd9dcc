#include "client/snapshot/identity.h"

#include <grp.h>
#include <linux/capability.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdint>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "platform/errors.h"
#include "platform/text.h"

namespace gpumemd::snapshot {
namespace {

bool KeepOnly(uint64_t capabilities) {
  __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
  __user_cap_data_struct halves[2] = {};
  if (syscall(SYS_capget, &header, halves) != 0) return false;
  for (__user_cap_data_struct& half : halves) {
    half.effective = half.permitted &= static_cast<uint32_t>(capabilities);
    half.inheritable = 0;
    capabilities >>= 32;
  }
  return syscall(SYS_capset, &header, halves) == 0;
}

}  // namespace

absl::Status Become(const std::string& identity) {
  std::vector<std::string> fields = absl::StrSplit(identity, ':');
  fields.resize(4);
  uid_t user = 0;
  gid_t group = 0;
  uint64_t capabilities = 0;
  std::vector<gid_t> groups;
  bool valid = absl::SimpleAtoi(fields[0], &user) &&
               absl::SimpleAtoi(fields[1], &group) &&
               absl::SimpleHexAtoi(fields[3], &capabilities);
  for (const absl::string_view word : absl::StrSplit(fields[2], ',')) {
    valid = valid && absl::SimpleAtoi(word, &groups.emplace_back());
  }
  if (!valid) {
    return absl::InvalidArgumentError(Quote(identity) + " names no user");
  }
  // A daemon that is not root serves only callers with its own groups.
  if ((geteuid() == 0 && setgroups(groups.size(), groups.data()) != 0) ||
      setresgid(group, group, group) != 0 || setresuid(user, user, user) != 0 ||
      getuid() != user || getgid() != group || !KeepOnly(capabilities) ||
      prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0) {
    return ErrnoError("take on your user and groups");
  }
  return absl::OkStatus();
}

}  // namespace gpumemd::snapshot
