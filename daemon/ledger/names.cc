#include "daemon/ledger/names.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "platform/status_macros.h"
#include "platform/text.h"

namespace gpumemd {
namespace {

absl::StatusOr<std::string> IdIn(std::string_view collection,
                                 std::string_view name) {
  if (!name.starts_with(collection)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the name %s must start with '%s'", Quote(name), collection));
  }
  return std::string(name.substr(collection.size()));
}

}  // namespace

absl::Status CheckTenantId(std::string_view tenant) {
  const auto allowed = [](char c) {
    return absl::ascii_isalnum(c) || c == '.' || c == '-' || c == '_';
  };
  if (tenant.empty() || tenant.size() > 63 || !absl::ascii_isalnum(tenant[0]) ||
      !std::ranges::all_of(tenant, allowed)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s cannot name a tenant; use up to 63 letters, digits, '.', '-' and "
        "'_', starting with a letter or digit",
        Quote(tenant)));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> ParseTenantName(std::string_view name) {
  ASSIGN_OR_RETURN(std::string tenant, IdIn("tenants/", name));
  RETURN_IF_ERROR(CheckTenantId(tenant));
  return tenant;
}

absl::StatusOr<std::string> ParseDeviceName(std::string_view name) {
  return IdIn("devices/", name);
}

std::string_view PoolId(std::string_view pool_name) {
  // A tenant's id has no slash.
  for (int part = 0; part < 3; ++part) {
    pool_name.remove_prefix(pool_name.find('/') + 1);
  }
  return pool_name;
}

std::string TenantOfPool(std::string_view pool_name) {
  pool_name.remove_prefix(pool_name.find('/') + 1);
  return std::string(pool_name.substr(0, pool_name.find('/')));
}

}  // namespace gpumemd
