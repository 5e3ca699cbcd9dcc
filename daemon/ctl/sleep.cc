// sleep, wake and drain: moving pools off their device and back.
#include "absl/strings/str_format.h"
#include "daemon/ctl/commands.h"
#include "daemon/ctl/display.h"
#include "daemon/ctl/lookup.h"
#include "daemon/quantities.h"
#include "platform/text.h"
#include "proto/times.h"

namespace gpumemd {
namespace {

// The daemon bounds the wait for consent; a copy takes as long as it takes.
constexpr absl::Duration kNoDeadline = absl::InfiniteDuration();

absl::StatusOr<google::protobuf::Duration> TimeoutOf(
    const Arguments& arguments) {
  ASSIGN_OR_RETURN(const absl::Duration timeout,
                   ParseDuration(arguments.timeout));
  if (timeout > absl::Hours(1)) {
    return absl::InvalidArgumentError("--timeout can be 1h at most");
  }
  // On the wire, zero asks for the default.
  return ToProto(std::max(timeout, absl::Nanoseconds(1)));
}

// For a SleepPoolResponse or a WakePoolResponse.
template <typename Response, typename Request>
absl::Status Move(const Arguments& arguments, Request request) {
  ASSIGN_OR_RETURN(const AdminClient client,
                   AdminClient::Connect(arguments.directory));
  ASSIGN_OR_RETURN(*request.mutable_name(),
                   FindPool(client, arguments.pool, arguments.tenant));
  ASSIGN_OR_RETURN(const auto response,
                   client.Call<Response>(request, kNoDeadline));
  const v1::PoolState state = response.pool().state();
  std::string text = Printable(request.name()) +
                     (state == v1::POOL_STATE_AWAKE    ? " is awake"
                      : state == v1::POOL_STATE_ASLEEP ? " is asleep"
                                                       : " is discarded");
  if (const v1::Transfer& moved = response.transfer(); moved.size_bytes() > 0) {
    absl::StrAppendFormat(
        &text, "; copied %s in %.3f s, of %.3f s in all",
        FormatBytes(moved.size_bytes()),
        absl::ToDoubleSeconds(FromProto(moved.copy_duration())),
        absl::ToDoubleSeconds(FromProto(moved.total_duration())));
  }
  Report(arguments.json, response, text + "\n");
  return absl::OkStatus();
}

}  // namespace

absl::Status Sleep(const Arguments& arguments) {
  v1::SleepPoolRequest request;
  request.set_discard(arguments.discard);
  ASSIGN_OR_RETURN(*request.mutable_timeout(), TimeoutOf(arguments));
  return Move<v1::SleepPoolResponse>(arguments, request);
}

absl::Status Wake(const Arguments& arguments) {
  return Move<v1::WakePoolResponse>(arguments, v1::WakePoolRequest());
}

absl::Status Drain(const Arguments& arguments) {
  v1::DrainDeviceRequest drain;
  ASSIGN_OR_RETURN(*drain.mutable_timeout(), TimeoutOf(arguments));
  ASSIGN_OR_RETURN(const AdminClient client,
                   AdminClient::Connect(arguments.directory));
  ASSIGN_OR_RETURN(auto device, FindDevice(client, arguments.device));
  drain.set_name(device.name());
  v1::UndrainDeviceRequest undrain;
  undrain.set_name(device.name());
  ASSIGN_OR_RETURN(device, arguments.undo
                               ? client.Call<v1::Device>(undrain, kNoDeadline)
                               : client.Call<v1::Device>(drain, kNoDeadline));
  Report(arguments.json, device,
         IdOf(device.name()) +
             (arguments.undo ? " serves again; its pools wake when opened, or "
                               "with `gpumemctl wake`\n"
                             : " is drained; gpumemd holds nothing on it\n"));
  return absl::OkStatus();
}

}  // namespace gpumemd
