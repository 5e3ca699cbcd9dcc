#ifndef GPUMEMD_DAEMON_CTL_ADMIN_CLIENT_H_
#define GPUMEMD_DAEMON_CTL_ADMIN_CLIENT_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "gpumemd/v1/admin_service.pb.h"
#include "platform/status_macros.h"
#include "platform/unique_fd.h"
#include "proto/rpc_channel.h"

namespace gpumemd {

// A connection to admin.sock.
class AdminClient {
 public:
  // UNAVAILABLE, with the remedy, if no daemon answers.
  static absl::StatusOr<AdminClient> Connect(const std::string& directory);

  // The daemon's pidfd; invalid if it lies in another pid namespace.
  int daemon_pidfd() const { return daemon_.get(); }
  const RpcChannel& channel() const { return *channel_; }

  template <typename Response, typename Request>
  absl::StatusOr<Response> Call(
      const Request& request, absl::Duration timeout = absl::Minutes(1)) const {
    Response response;
    RETURN_IF_ERROR(channel_->Call(request, response, timeout));
    return response;
  }

  // All pages of a list, as one.
  template <typename Response, typename Request>
  absl::StatusOr<Response> List(Request request) const {
    request.set_page_size(1000);
    Response all;
    do {
      ASSIGN_OR_RETURN(const Response page, Call<Response>(request));
      all.MergeFrom(page);
      request.set_page_token(page.next_page_token());
    } while (!request.page_token().empty());
    all.clear_next_page_token();
    return all;
  }

 private:
  AdminClient() = default;

  std::unique_ptr<RpcChannel> channel_;
  UniqueFd daemon_;
};

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_CTL_ADMIN_CLIENT_H_
