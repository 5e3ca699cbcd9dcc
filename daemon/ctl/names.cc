// names: what the shells' completions offer.
#include "daemon/ledger/names.h"

#include <set>

#include "absl/strings/str_format.h"
#include "daemon/ctl/commands.h"
#include "daemon/ctl/display.h"
#include "daemon/ctl/lookup.h"
#include "platform/text.h"

namespace gpumemd {

absl::Status Names(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const AdminClient client,
                   AdminClient::Connect(arguments.directory));
  std::set<std::string> names;
  if (arguments.kind == "pools") {
    ASSIGN_OR_RETURN(const auto list, ListPools(client, ""));
    for (const v1::Pool& pool : list.pools()) {
      if (!pool.deleted()) names.emplace(PoolId(pool.name()));
    }
  } else if (arguments.kind == "devices") {
    ASSIGN_OR_RETURN(const auto list, ListDevices(client));
    for (const v1::Device& device : list.devices()) {
      names.insert(IdOf(device.name()));
    }
  } else {
    ASSIGN_OR_RETURN(const auto list, client.List<v1::ListTenantsResponse>(
                                          v1::ListTenantsRequest()));
    for (const v1::Tenant& tenant : list.tenants()) {
      names.insert(IdOf(tenant.name()));
    }
  }
  for (const std::string& name : names) absl::PrintF("%s\n", Printable(name));
  return absl::OkStatus();
}

}  // namespace gpumemd
