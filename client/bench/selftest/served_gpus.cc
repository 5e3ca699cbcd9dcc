// The daemon lists its GPUs in its reply to a Hello. The client library keeps
// that to itself, and a second copy of its message classes cannot share a
// process with it. So this reads the reply by the numbers of control.proto.

#include "client/bench/selftest/served_gpus.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <map>
#include <utility>

#include "google/protobuf/unknown_field_set.h"
#include "gpumemd/v1/control.pb.h"
#include "platform/directory.h"
#include "platform/process.h"
#include "platform/socket.h"
#include "platform/status_macros.h"

namespace gpumemd::selftest {
namespace {

using google::protobuf::UnknownField;
using google::protobuf::UnknownFieldSet;

// Of an entry of a map.
constexpr int kKey = 1;
constexpr int kValue = 2;

// Each string or message that `message` has in the field `number`.
std::vector<std::string> Field(const std::string& message, int number) {
  std::vector<std::string> values;
  UnknownFieldSet fields;
  if (!fields.ParseFromString(message)) return values;
  for (int i = 0; i < fields.field_count(); ++i) {
    const UnknownField& field = fields.field(i);
    if (field.number() == number &&
        field.type() == UnknownField::TYPE_LENGTH_DELIMITED) {
      values.emplace_back(field.length_delimited());
    }
  }
  return values;
}

absl::StatusOr<Packet> SayHello() {
  ASSIGN_OR_RETURN(
      const UniqueFd control,
      ConnectTo(DirectoryToReach("") + kControlSocket, SOCK_SEQPACKET));
  ASSIGN_OR_RETURN(const UniqueFd pidfd, OpenPidfd(getpid()));
  const int descriptor = pidfd.get();
  UnknownFieldSet request;
  request.AddLengthDelimited(v1::ControlRequest::kHelloFieldNumber, "");
  std::string bytes;
  request.SerializeToString(&bytes);
  RETURN_IF_ERROR(SendPacket(control.get(), bytes, {&descriptor, 1}));
  // The supervisor has the time limit.
  return ReceivePacket(control.get(), absl::InfiniteDuration());
}

}  // namespace

absl::StatusOr<std::vector<std::string>> ServedGpus() {
  ASSIGN_OR_RETURN(const Packet reply, SayHello());
  if (const auto refusal =
          Field(reply.bytes, v1::ControlReply::kMessageFieldNumber);
      !refusal.empty()) {
    return absl::UnavailableError(refusal.front());
  }
  // The length puts nvidia10 after nvidia9.
  std::map<std::pair<size_t, std::string>, std::string> by_file;
  for (const std::string& entry :
       Field(reply.bytes, v1::ControlReply::kDeviceFilesFieldNumber)) {
    const std::string file = Field(entry, kValue).at(0);
    if (UniqueFd(open(file.c_str(), O_RDWR | O_CLOEXEC)).valid()) {
      by_file[{file.size(), file}] = Field(entry, kKey).at(0);
    }
  }
  std::vector<std::string> uuids;
  uuids.reserve(by_file.size());
  for (const auto& [file, uuid] : by_file) uuids.push_back(uuid);
  return uuids;
}

}  // namespace gpumemd::selftest
