#include "client/memory/listing.h"

#include <string_view>
#include <utility>

#include "client/memory/open_pools.h"
#include "proto/times.h"

namespace gpumemd {

absl::StatusOr<std::vector<ListedPool>> ListPools(Client& client,
                                                  const std::string& key,
                                                  const std::string& value) {
  std::map<std::string, std::vector<ListedPool>> by_tenant;
  std::string own;
  v1::ListVisiblePoolsRequest request;
  do {
    v1::ListVisiblePoolsResponse response;
    RETURN_IF_ERROR(client.impl().connection().Call(request, response));
    for (const v1::Pool& pool : response.pools()) {
      constexpr std::string_view kTenants = "tenants/";
      constexpr std::string_view kPools = "/pools/";
      const size_t end = pool.name().find(kPools, kTenants.size());
      const std::string tenant = pool.name().substr(0, end);
      // Another tenant's holders are hidden.
      if (pool.holders_size() > 0) own = tenant;
      const auto label = pool.labels().find(key);
      if (pool.deleted() || label == pool.labels().end() ||
          label->second != value) {
        continue;
      }
      by_tenant[tenant].push_back(
          {.name = pool.name().substr(end + kPools.size()),
           .device = pool.device(),
           .labels = {pool.labels().begin(), pool.labels().end()},
           .created = FromProto(pool.create_time()),
           .asleep = pool.state() != v1::POOL_STATE_AWAKE,
           .empty = pool.tensor_count() == 0 ||
                    pool.state() == v1::POOL_STATE_DISCARDED});
    }
    request.set_page_token(response.next_page_token());
  } while (!request.page_token().empty());
  return std::move(by_tenant[own]);
}

absl::Status DeletePool(Client& client, const ListedPool& pool) {
  return client.impl().Delete(pool.name, pool.device);
}

}  // namespace gpumemd
