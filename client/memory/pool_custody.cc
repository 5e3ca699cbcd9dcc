// Pool::Impl's part in custody.h.
#include <utility>

#include "client/memory/pool_impl.h"
#include "platform/status_macros.h"

namespace gpumemd {

absl::Status Pool::Impl::Keep(v1::KeepPoolRequest request) {
  request.set_lease(lease());
  v1::KeepPoolResponse response;
  RETURN_IF_ERROR(segments_.Call(request, response));
  settings_ = response.pool();
  return absl::OkStatus();
}

absl::Status Pool::Impl::ChangeSettings(v1::KeepPoolRequest request) {
  ASSIGN_OR_RETURN(const Lock lock, Acquire());
  return Keep(std::move(request));
}

absl::Status Pool::Impl::TakeCustody(v1::KeepPoolRequest request) {
  ASSIGN_OR_RETURN(const Lock lock, Acquire());
  RETURN_IF_ERROR(Keep(std::move(request)));
  // An earlier run of this process may have left it so.
  if (segments_.in_custody()) return absl::OkStatus();
  if (in_doubt_) RETURN_IF_ERROR(Update().status());
  told_ = catalog_.entries().size();
  return segments_.TakeCustody();
}

void Pool::Impl::TakeCustody(v1::Pool settings) {
  const Lock lock(mutex_);
  settings_ = std::move(settings);
  segments_.TakeCustody().IgnoreError();  // It has no segment to fetch.
  NoteLost();
}

void Pool::Impl::NoteLost() {
  segments_.ForgetDaemonIds();
  told_ = cursor_ = version_ = 0;
  untold_ = true;
}

absl::StatusOr<Standing> Pool::Impl::AskStanding() {
  v1::ReadPoolRequest request;
  request.set_lease(lease());
  request.set_cursor(UINT64_MAX);
  v1::ReadPoolResponse response;
  // Without the lock and briefly, since the daemon may be stopped or stuck.
  const absl::Status status = connection_.Attempt(
      [&](Link& link) {
        return link.Call(request, response, absl::Seconds(2));
      },
      absl::ZeroDuration());
  if (absl::IsNotFound(status)) {
    ASSIGN_OR_RETURN(const Lock lock, Acquire());
    NoteLost();
    return Standing::kLost;
  }
  RETURN_IF_ERROR(status);
  return response.deleted() ? Standing::kDeleted : Standing::kKept;
}

absl::Status Pool::Impl::Undelete() {
  ASSIGN_OR_RETURN(const Lock lock, Acquire());
  return Keep({});
}

v1::OpenPoolRequest Pool::Impl::RequestToReopen() {
  const Lock lock(mutex_);
  v1::OpenPoolRequest request;
  request.set_pool_id(terms_.name);
  request.set_access(v1::ACCESS_WRITE);
  request.set_only_if_vacant(true);
  *request.mutable_pool() = settings_;
  return request;
}

absl::Status Pool::Impl::HandBack() {
  ASSIGN_OR_RETURN(const Lock lock, Acquire());
  if (!ahead()) return absl::OkStatus();
  RETURN_IF_ERROR(segments_.HandBack());
  // The daemon may have carried out a call whose answer was lost.
  v1::ReadPoolRequest request;
  request.set_lease(lease());
  request.set_cursor(cursor_);
  v1::ReadPoolResponse response;
  RETURN_IF_ERROR(segments_.Call(request, response));
  cursor_ = response.contents().cursor();
  told_ += response.contents().tensors().ranks_size();
  // In one call, so that no successor finds a part of the tensors.
  if (told_ < catalog_.entries().size()) {
    RETURN_IF_ERROR(Tell(catalog_.RequestFrom(told_)));
  }
  untold_ = false;
  return absl::OkStatus();
}

}  // namespace gpumemd
