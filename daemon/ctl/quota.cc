// quota: shows the tenants' limits, or changes one.
#include "absl/strings/str_format.h"
#include "daemon/ctl/commands.h"
#include "daemon/ctl/display.h"
#include "daemon/ctl/lookup.h"
#include "daemon/ctl/tables.h"
#include "daemon/quantities.h"
#include "platform/text.h"

namespace gpumemd {
namespace {

absl::StatusOr<v1::ListTenantsResponse> SetQuota(const AdminClient& client,
                                                 const Arguments& arguments) {
  if (arguments.device.empty() || arguments.size.empty() != arguments.reset) {
    return absl::InvalidArgumentError(
        "to change a quota, give TENANT DEVICE and either SIZE or --reset");
  }
  v1::SetQuotaRequest request;
  ASSIGN_OR_RETURN(*request.mutable_name(), FindTenant(arguments.tenant));
  ASSIGN_OR_RETURN(const auto device, FindDevice(client, arguments.device));
  request.set_device(IdOf(device.name()));
  if (!arguments.reset) {
    ASSIGN_OR_RETURN(const Size size, ParseSize(arguments.size));
    request.set_quota_bytes(size.Of(device.total_bytes()));
  }
  v1::ListTenantsResponse changed;
  ASSIGN_OR_RETURN(*changed.add_tenants(), client.Call<v1::Tenant>(request));
  return changed;
}

absl::StatusOr<v1::ListTenantsResponse> GetQuotas(const AdminClient& client,
                                                  const std::string& tenant) {
  if (tenant.empty()) {
    return client.List<v1::ListTenantsResponse>(v1::ListTenantsRequest());
  }
  v1::GetTenantRequest request;
  ASSIGN_OR_RETURN(*request.mutable_name(), FindTenant(tenant));
  v1::ListTenantsResponse one;
  ASSIGN_OR_RETURN(*one.add_tenants(), client.Call<v1::Tenant>(request));
  return one;
}

}  // namespace

absl::Status Quota(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const AdminClient client,
                   AdminClient::Connect(arguments.directory));
  const bool change =
      !arguments.device.empty() || !arguments.size.empty() || arguments.reset;
  ASSIGN_OR_RETURN(const auto list, change
                                        ? SetQuota(client, arguments)
                                        : GetQuotas(client, arguments.tenant));
  absl::PrintF("%s", arguments.json ? JsonList("tenants", list.tenants())
                     : list.tenants().empty()
                         ? "no tenant is configured or connected\n"
                         : TenantTable(list));
  return absl::OkStatus();
}

}  // namespace gpumemd
