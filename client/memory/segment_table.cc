#include "client/memory/segment_table.h"

#include <algorithm>

#include "gpumemd/v1/memory_service.pb.h"
#include "proto/limits.h"

namespace gpumemd {

absl::StatusOr<SegmentSource::Extent> SegmentTable::Create(uint64_t bytes) {
  const std::lock_guard lock(mutex_);
  ASSIGN_OR_RETURN(const uint64_t id,
                   adopt_ ? CreateAdopted(bytes) : CreateGranted(bytes));
  const Region& region = *entries_.at(id).region;
  return Extent{id, region.data(), region.bytes()};
}

absl::Status SegmentTable::Delete(uint64_t id) {
  const std::lock_guard lock(mutex_);
  // If this fails, no work runs any more.
  device_.Synchronize().IgnoreError();
  return Release(id);
}

absl::Status SegmentTable::Import(
    const google::protobuf::RepeatedPtrField<v1::Segment>& segments) {
  const std::lock_guard lock(mutex_);
  for (const v1::Segment& segment : segments) {
    if (!entries_.contains(segment.id())) RETURN_IF_ERROR(Add(segment));
  }
  return asleep_ ? absl::OkStatus() : MapMissing();
}

SegmentView SegmentTable::View(uint64_t id) const {
  const std::lock_guard lock(mutex_);
  return entries_.at(id).view();
}

absl::Status SegmentTable::UnmapAll() {
  const std::lock_guard lock(mutex_);
  absl::Status drained = device_.Synchronize();
  asleep_ = true;
  unmapped_.clear();
  for (auto& [id, entry] : entries_) {
    Unmap(entry);
    unmapped_.push_back(id);
  }
  return drained;
}

absl::Status SegmentTable::MapAll() {
  std::unique_lock lock(mutex_);
  absl::Status status = MapMissing();
  asleep_ = !status.ok();
  lock.unlock();
  if (!status.ok()) UnmapAll().IgnoreError();
  return status;
}

absl::Status SegmentTable::Rehome() {
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(device_.Synchronize());
  for (auto& [id, entry] : entries_) {
    if (!entry.imported) continue;
    Region& region = *entry.region;
    RETURN_IF_ERROR(CheckQuota(region.bytes(), id));
    ASSIGN_OR_RETURN(const LocalDevice::Allocation home,
                     device_.Allocate(region.bytes()));
    RETURN_IF_ERROR(
        device_.Copy(home.region->data(), region.data(), region.bytes()));
    absl::Status status = HandOver(home, id).status();
    Unmap(entry);
    if (status.ok()) status = region.MapFrom(*home.region);
    if (!status.ok()) {
      // Whichever copy the daemon has now is the true one.
      unmapped_.push_back(id);
      RETURN_IF_ERROR(MapMissing());
      return status;
    }
    MarkMapped(entry, /*imported=*/false);
  }
  return absl::OkStatus();
}

absl::Status SegmentTable::MakeReadOnly() {
  const std::lock_guard lock(mutex_);
  read_only_ = true;
  for (auto& [id, entry] : entries_) {
    if (entry.mapped) RETURN_IF_ERROR(entry.region->MakeReadOnly());
  }
  return absl::OkStatus();
}

SegmentTable::ObserverId SegmentTable::AddObserver(SegmentObserver observer) {
  const std::lock_guard lock(mutex_);
  for (const auto& [id, entry] : entries_) {
    if (entry.mapped && observer.after_map) observer.after_map(entry.view());
  }
  return observers_.insert(observers_.end(), std::move(observer));
}

void SegmentTable::RemoveObserver(ObserverId observer) {
  const std::lock_guard lock(mutex_);
  observers_.erase(observer);
}

absl::Status SegmentTable::Add(const v1::Segment& segment) {
  ASSIGN_OR_RETURN(std::unique_ptr<Region> region,
                   device_.Reserve(segment.size_bytes()));
  Entry& entry = entries_[segment.id()] = {std::move(region)};
  // A process outside the daemon's IMEX channel needs the descriptor.
  if (!asleep_ && !segment.fabric_handle().empty() &&
      entry.region->MapFabric(segment.fabric_handle(), read_only_).ok()) {
    MarkMapped(entry, /*imported=*/true);
  } else {
    unmapped_.push_back(segment.id());
  }
  return absl::OkStatus();
}

absl::Status SegmentTable::MapMissing() {
  while (!unmapped_.empty()) {
    const size_t count =
        std::min<size_t>(unmapped_.size(), kMaxSegmentsPerFetch);
    RETURN_IF_ERROR(MapFetched(std::span(unmapped_).first(count)));
    unmapped_.erase(unmapped_.begin(),
                    unmapped_.begin() + static_cast<ptrdiff_t>(count));
  }
  return absl::OkStatus();
}

absl::Status SegmentTable::MapFetched(std::span<const uint64_t> ids) {
  v1::ControlRequest request;
  request.mutable_fetch()->set_lease(lease_);
  request.mutable_fetch()->mutable_segments()->Add(ids.begin(), ids.end());
  ASSIGN_OR_RETURN(const Received<v1::ControlReply> reply,
                   Exchange(request, ids.size()));
  for (size_t i = 0; i < ids.size(); ++i) {
    RETURN_IF_ERROR(Map(entries_.at(ids[i]), reply.descriptors[i]));
  }
  return absl::OkStatus();
}

absl::Status SegmentTable::Map(Entry& entry, const UniqueFd& descriptor) {
  if (entry.mapped) return absl::OkStatus();
  RETURN_IF_ERROR(entry.region->Map(descriptor.get(), read_only_));
  MarkMapped(entry, /*imported=*/true);
  return absl::OkStatus();
}

absl::StatusOr<Received<v1::ControlReply>> SegmentTable::Exchange(
    const v1::ControlRequest& request, size_t segments) {
  Received<v1::ControlReply> reply;
  RETURN_IF_ERROR(connection_.Attempt([&](Link& link) {
    ASSIGN_OR_RETURN(reply, link.Exchange(request));
    return absl::OkStatus();
  }));
  if (reply.descriptors.size() != segments) {
    return absl::InternalError("the daemon sent the wrong number of segments");
  }
  return reply;
}

absl::StatusOr<uint64_t> SegmentTable::CreateGranted(uint64_t bytes) {
  v1::ControlRequest request;
  request.mutable_grant()->set_lease(lease_);
  request.mutable_grant()->set_size_bytes(bytes);
  request.mutable_grant()->set_request_id(NewRequestId());
  ASSIGN_OR_RETURN(const Received<v1::ControlReply> reply,
                   Exchange(request, 1));
  const uint64_t id = reply.message.segment().id();
  absl::Status status = Add(reply.message.segment());
  if (status.ok()) status = Map(entries_.at(id), reply.descriptors[0]);
  std::erase(unmapped_, id);
  if (status.ok()) return id;
  Release(id).IgnoreError();
  return status;
}

absl::StatusOr<uint64_t> SegmentTable::CreateAdopted(uint64_t bytes) {
  RETURN_IF_ERROR(CheckQuota(bytes, 0));
  ASSIGN_OR_RETURN(LocalDevice::Allocation memory, device_.Allocate(bytes));
  ASSIGN_OR_RETURN(const uint64_t id, HandOver(memory, 0));
  MarkMapped(entries_[id] = {std::move(memory.region)}, /*imported=*/false);
  return id;
}

absl::StatusOr<uint64_t> SegmentTable::HandOver(
    const LocalDevice::Allocation& memory, uint64_t replaces) {
  v1::ControlRequest deposit;
  deposit.mutable_deposit();
  v1::CreateSegmentRequest request;
  request.set_lease(lease_);
  request.set_size_bytes(memory.region->bytes());
  request.set_request_id(NewRequestId());
  request.set_replaces(replaces);
  v1::CreateSegmentResponse response;
  RETURN_IF_ERROR(connection_.Attempt([&](Link& link) {
    const int descriptor = memory.descriptor.get();
    ASSIGN_OR_RETURN(const Received<v1::ControlReply> receipt,
                     link.Exchange(deposit, {&descriptor, 1}));
    request.set_deposit(receipt.message.deposit());
    return link.Call(request, response);
  }));
  return response.segment().id();
}

absl::Status SegmentTable::CheckQuota(uint64_t bytes, uint64_t replaces) {
  v1::CreateSegmentRequest request;
  request.set_lease(lease_);
  request.set_size_bytes(bytes);
  request.set_replaces(replaces);
  request.set_validate_only(true);
  v1::CreateSegmentResponse response;
  return connection_.Call(request, response);
}

absl::Status SegmentTable::Release(uint64_t id) {
  if (auto gone = entries_.extract(id)) Unmap(gone.mapped());
  std::erase(unmapped_, id);
  v1::DeleteSegmentRequest request;
  request.set_lease(lease_);
  request.set_segment(id);
  v1::DeleteSegmentResponse response;
  return connection_.Call(request, response);
}

void SegmentTable::MarkMapped(Entry& entry, bool imported) {
  entry.mapped = true;
  entry.imported = imported;
  for (const SegmentObserver& observer : observers_) {
    if (observer.after_map) observer.after_map(entry.view());
  }
}

void SegmentTable::Unmap(Entry& entry) {
  if (!std::exchange(entry.mapped, false)) return;
  for (const SegmentObserver& observer : observers_) {
    if (observer.before_unmap) observer.before_unmap(entry.view());
  }
  entry.region->Unmap();
}

}  // namespace gpumemd
