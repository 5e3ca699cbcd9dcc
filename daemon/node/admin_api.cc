// AdminApi's methods for the node, its devices and its tenants.
#include "daemon/node/admin_api.h"

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "daemon/ledger/names.h"
#include "daemon/ledger/orphans.h"
#include "daemon/ledger/quota.h"
#include "daemon/node/doctor.h"
#include "daemon/node/paging.h"
#include "daemon/orphan_words.h"
#include "platform/errors.h"
#include "platform/status_macros.h"
#include "platform/text.h"
#include "proto/times.h"
#include "proto/validation.h"

namespace gpumemd {
namespace {

// Whether it is spelled as an unlisted user's is: "uid-1000".
bool IsUserTenant(absl::string_view tenant) {
  uid_t uid = 0;
  return absl::ConsumePrefix(&tenant, "uid-") &&
         absl::SimpleAtoi(tenant, &uid) && tenant == std::to_string(uid);
}

}  // namespace

absl::Status AdminApi::Once(Node::Lock& lock, const std::string& request_id,
                            const Message& request, Message& response,
                            absl::FunctionRef<absl::Status()> handle) {
  constexpr size_t kRemembered = 1024;
  RETURN_IF_ERROR(node_.CheckRunning());
  RETURN_IF_ERROR(CheckRequestId(request_id));
  node_.vault().FreeAbandoned();
  if (request_id.empty()) return handle();
  // As text, since the bytes of a map come in any order.
  const std::string text =
      std::string(request.GetTypeName()) + request.ShortDebugString();
  while (!remembered_.try_emplace(request_id, Remembered{text}).second) {
    const Remembered& earlier = remembered_.at(request_id);
    if (earlier.request != text) {
      return absl::InvalidArgumentError(
          "that request_id was used for another request; choose a new one");
    }
    if (earlier.response) {
      return response.ParseFromString(*earlier.response)
                 ? absl::OkStatus()
                 : absl::InternalError("cannot read the earlier response");
    }
    if (!node_.Wait(lock, absl::InfiniteFuture())) return node_.CheckRunning();
  }
  absl::Status status = handle();
  node_.Notify();
  if (!status.ok()) {
    remembered_.erase(request_id);
    return status;
  }
  remembered_.at(request_id).response = response.SerializeAsString();
  remembered_order_.push_back(request_id);
  if (remembered_order_.size() > kRemembered) {
    remembered_.erase(remembered_order_.front());
    remembered_order_.pop_front();
  }
  return absl::OkStatus();
}

absl::Status AdminApi::Handle(Node::Lock&, const v1::GetNodeRequest&,
                              v1::Node& response) {
  const Usage& total = node_.ledger().total();
  const DescriptorStore::Info store = node_.vault().store();
  response.set_version(GPUMEMD_VERSION);
  response.set_pid(getpid());
  response.set_directory(Printable(node_.directory()));
  *response.mutable_start_time() = ToProto(node_.start_time());
  response.set_descriptor_store(store.kind);
  response.set_keeper_pid(store.pid);
  response.set_pool_count(total.pools);
  response.set_segment_count(total.segments);
  response.set_segment_limit(node_.policy().max_segments);
  response.set_client_count(total.processes);
  for (const std::string& name : node_.lost_pools()) {
    response.add_lost_pools(name);
  }
  const MissingGpus& missing = node_.missing_gpus();
  response.set_no_gpu_reason(missing.reason);
  response.set_awaits_gpus(missing.awaited);
  for (const std::string& gpu : missing.unserved)
    response.add_unserved_gpus(gpu);
  if (!node_.ledger().orphans().empty()) {
    *response.mutable_orphans() = DescribeOrphans(node_.ledger());
  }
  return absl::OkStatus();
}

absl::Status AdminApi::Handle(Node::Lock&, const v1::ShutdownRequest& request,
                              google::protobuf::Empty&) {
  const std::map<Id, PoolEntry>& pools = node_.ledger().pools();
  if (!pools.empty() && !request.force()) {
    return WithDetail(
        absl::FailedPreconditionError(absl::StrFormat(
            "%d pool(s) would be lost, %s among them; delete them with "
            "`gpumemctl delete`, or add --force",
            pools.size(), Quote(PoolId(pools.begin()->second.name())))),
        {"POOLS_EXIST", {{"count", std::to_string(pools.size())}}});
  }
  if (!node_.ledger().orphans().empty() && !request.force()) {
    return WithDetail(absl::FailedPreconditionError(
                          OrphansInWords(DescribeOrphans(node_.ledger())) +
                          ", or add --force"),
                      {"ORPHANS_EXIST"});
  }
  node_.Stop();
  shut_down_();
  return absl::OkStatus();
}

absl::Status AdminApi::Handle(Node::Lock&, const v1::DropOrphansRequest&,
                              v1::Orphans& response) {
  response = DescribeOrphans(node_.ledger());
  if (response.segment_count() == 0) return absl::OkStatus();
  RETURN_IF_ERROR(node_.Commit(PlanDropOrphans(node_.ledger())));
  node_.events().Add(
      LogLevel::kInfo, "ORPHANS_DROPPED", "",
      absl::StrFormat("%d segment(s)", response.segment_count()));
  return absl::OkStatus();
}

absl::Status AdminApi::Handle(Node::Lock& lock, const v1::DiagnoseRequest&,
                              v1::DiagnoseResponse& response) {
  response = Diagnose(node_, lock);
  return absl::OkStatus();
}

absl::Status AdminApi::Handle(Node::Lock&,
                              const v1::ListDevicesRequest& request,
                              v1::ListDevicesResponse& response) {
  ASSIGN_OR_RETURN(Page page,
                   Page::Parse(request.page_size(), request.page_token()));
  for (const auto& [device, backend] : node_.backends()) {
    if (page.Admit(device)) *response.add_devices() = DescribeDevice(device);
  }
  response.set_next_page_token(page.next_token());
  return absl::OkStatus();
}

absl::Status AdminApi::Handle(Node::Lock& lock,
                              const v1::DrainDeviceRequest& request,
                              v1::Device& response) {
  const Ledger& ledger = node_.ledger();
  ASSIGN_OR_RETURN(const std::string device, FindGpu(request.name()));
  RETURN_IF_ERROR(ConsentDeadline(request.timeout()).status());
  RETURN_IF_ERROR(node_.Commit(PlanDrain(ledger, device, true)));
  absl::Status first_failure;
  for (auto next = ledger.pools().begin(); next != ledger.pools().end();) {
    const Id id = next->first;
    if (next->second.device() == device) {
      // Its own, as the copies before it take time.
      const absl::Time deadline = *ConsentDeadline(request.timeout());
      const absl::Status slept =
          sleeper_.Sleep(lock, id, false, deadline).status();
      if (!absl::IsAborted(slept)) first_failure.Update(slept);
    }
    next = ledger.pools().upper_bound(id);
  }
  FollowDrain(lock, device);
  RETURN_IF_ERROR(WithContext(
      first_failure, device + " takes no new memory, but is not empty"));
  if (ledger.FindDrain(device) == 0) {
    return absl::AbortedError("the drain was undone meanwhile");
  }
  node_.events().Add(LogLevel::kInfo, "DEVICE_DRAINED", request.name(), "");
  response = DescribeDevice(device);
  return absl::OkStatus();
}

absl::Status AdminApi::Handle(Node::Lock& lock,
                              const v1::UndrainDeviceRequest& request,
                              v1::Device& response) {
  ASSIGN_OR_RETURN(const std::string device, FindGpu(request.name()));
  RETURN_IF_ERROR(node_.Commit(PlanDrain(node_.ledger(), device, false)));
  FollowDrain(lock, device);
  node_.events().Add(LogLevel::kInfo, "DEVICE_UNDRAINED", request.name(), "");
  response = DescribeDevice(device);
  return absl::OkStatus();
}

absl::Status AdminApi::Handle(Node::Lock&,
                              const v1::ListTenantsRequest& request,
                              v1::ListTenantsResponse& response) {
  ASSIGN_OR_RETURN(Page page,
                   Page::Parse(request.page_size(), request.page_token()));
  for (const std::string& tenant :
       KnownTenants(node_.ledger(), node_.policy())) {
    if (!page.Admit(tenant)) continue;
    v1::Tenant& listed = *response.add_tenants();
    listed = DescribeTenant(tenant);
    page.Count(listed.ByteSizeLong());
  }
  response.set_next_page_token(page.next_token());
  return absl::OkStatus();
}

absl::Status AdminApi::Handle(Node::Lock&, const v1::GetTenantRequest& request,
                              v1::Tenant& response) {
  ASSIGN_OR_RETURN(const std::string tenant, FindTenant(request.name()));
  response = DescribeTenant(tenant);
  return absl::OkStatus();
}

absl::Status AdminApi::Handle(Node::Lock&, const v1::SetQuotaRequest& request,
                              v1::Tenant& response) {
  ASSIGN_OR_RETURN(const std::string tenant, FindTenant(request.name()));
  RETURN_IF_ERROR(CheckDeviceExists(node_.policy(), request.device()));
  std::optional<uint64_t> bytes;
  if (request.has_quota_bytes()) bytes = request.quota_bytes();
  RETURN_IF_ERROR(
      node_.Commit(PlanQuota(node_.ledger(), tenant, request.device(), bytes)));
  node_.events().Add(LogLevel::kInfo, "QUOTA_SET", request.name(),
                     (bytes ? FormatBytes(*bytes) : "as configured") + " on " +
                         request.device());
  response = DescribeTenant(tenant);
  return absl::OkStatus();
}

absl::StatusOr<std::string> AdminApi::FindTenant(const std::string& name) {
  ASSIGN_OR_RETURN(std::string tenant, ParseTenantName(name));
  if (node_.policy().tenants.contains(tenant) ||
      node_.ledger().tenants().contains(tenant) ||
      (node_.config().admit_unlisted && IsUserTenant(tenant))) {
    return tenant;
  }
  return WithDetail(
      absl::NotFoundError(absl::StrFormat(
          "there is no tenant %s; name one from the configuration, or a user "
          "as uid-N",
          tenant)),
      {"TENANT_NOT_FOUND", {{"tenant", tenant}}});
}

absl::StatusOr<std::string> AdminApi::FindGpu(const std::string& name) {
  ASSIGN_OR_RETURN(std::string device, ParseDeviceName(name));
  RETURN_IF_ERROR(CheckDeviceExists(node_.policy(), device));
  if (device == kHostDevice) {
    return absl::InvalidArgumentError(
        "only a GPU can be drained; name one by its UUID");
  }
  return device;
}

void AdminApi::FollowDrain(Node::Lock& lock, const std::string& device) {
  const auto in_service = [&] { return node_.ledger().FindDrain(device) == 0; };
  Backend& backend = node_.backend(device);
  bool set = false;
  do {
    set = in_service();
    lock.unlock();
    backend.SetInService(set);
    lock.lock();
  } while (set != in_service());
}

v1::Device AdminApi::DescribeDevice(const std::string& device) {
  const Backend& backend = node_.backend(device);
  v1::Device result;
  result.set_name(DeviceName(device));
  result.set_model(backend.info().model);
  result.set_total_bytes(backend.info().total_bytes);
  result.set_capacity_bytes(CapacityOf(node_.policy(), device));
  result.set_used_bytes(node_.ledger().total().BytesOn(device));
  result.set_spare_bytes(backend.spare_bytes());
  if (const auto index = backend.index()) result.set_index(*index);
  result.set_draining(node_.ledger().FindDrain(device) != 0);
  return result;
}

v1::Tenant AdminApi::DescribeTenant(const std::string& tenant) {
  const Policy& policy = node_.policy();
  const Usage& usage = node_.ledger().UsageOf(tenant);
  v1::Tenant result;
  result.set_name(TenantName(tenant));
  for (const std::string& device : DevicesOf(node_.ledger(), policy, tenant)) {
    v1::Tenant::Usage& entry = *result.add_usage();
    entry.set_device(device);
    entry.set_used_bytes(usage.BytesOn(device));
    entry.set_quota_bytes(QuotaOf(node_.ledger(), policy, tenant, device));
  }
  result.set_pool_count(usage.pools);
  result.set_pool_limit(policy.For(tenant).max_pools);
  result.set_segment_count(usage.segments);
  result.set_segment_limit(policy.For(tenant).max_segments);
  result.set_connection_count(usage.processes);
  result.set_connection_limit(policy.For(tenant).max_connections);
  result.set_record_bytes(usage.record_bytes);
  result.set_record_limit_bytes(kMaxTenantRecordBytes);
  const auto& configured = node_.config().tenants;
  if (const auto found = configured.find(tenant); found != configured.end()) {
    for (const uid_t uid : found->second.uids) result.add_uids(uid);
    for (const gid_t gid : found->second.gids) result.add_gids(gid);
  }
  return result;
}

}  // namespace gpumemd
