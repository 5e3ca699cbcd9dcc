// A request is {"member": who the receiver is, "request": the task's own}. An
// answer is {"value": the task's own}, or {"code", "message"} for a failure.

#include "client/bench/selftest/crew.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "client/bench/buffer.h"
#include "platform/errors.h"
#include "platform/socket.h"
#include "platform/status_macros.h"
#include "platform/text.h"

namespace gpumemd::selftest {
namespace {

// After one rank's failure, how long the others have to tell of theirs.
constexpr absl::Duration kLastWords = absl::Seconds(1);
// Leaves room in a packet.
constexpr size_t kMaxMessageBytes = 2000;
// Marks a member that gave no answer. None cancels its own work.
constexpr absl::StatusCode kSilent = absl::StatusCode::kCancelled;

absl::Status Send(int channel, const Json& message) {
  return SendPacket(
      channel, message.dump(-1, ' ', false, Json::error_handler_t::replace));
}

absl::StatusOr<Member> MemberFrom(const Json& who) {
  ASSIGN_OR_RETURN(Client client, Client::Connect());
  ASSIGN_OR_RETURN(const Device device,
                   Device::Parse(who.at("device").get<std::string>()));
  return Member{{who.at("prefix"), who.at("bytes"),
                 absl::Milliseconds(who.at("milliseconds").get<int64_t>())},
                std::move(client),
                device,
                who.at("rank"),
                who.at("size"),
                who.at("group")};
}

std::map<std::string, std::string> EnvironmentFor(Sharing sharing, int rank) {
  if (sharing == Sharing::kNone) return {};
  std::map<std::string, std::string> environment = {
      {"NCCL_SOCKET_IFNAME", "lo"}, {"NCCL_IB_DISABLE", "1"}};
  if (sharing == Sharing::kAsPeers) {
    environment["NCCL_MULTI_RANK_GPU_ENABLE"] = "1";
  } else {
    environment["NCCL_HOSTID"] = absl::StrCat("selftest-", rank);
  }
  return environment;
}

// Low for a cause, and high for what one rank's trouble does to the others.
int Remoteness(const absl::Status& failure) {
  switch (failure.code()) {
    case absl::StatusCode::kAborted:
      return 0;
    case absl::StatusCode::kDeadlineExceeded:
    case absl::StatusCode::kUnavailable:
      return 2;
    case kSilent:
      return 3;
    default:
      return 1;
  }
}

}  // namespace

absl::StatusOr<Communicator> Member::Join() const {
  RETURN_IF_ERROR(bench::UseDevice(device));
  // A rank gives up first, since it knows better what it waited for.
  return Communicator::Create(device, {.rank = rank,
                                       .size = size,
                                       .rendezvous_daemon = true,
                                       .name = group_name,
                                       .timeout = settings.timeout * 3 / 4});
}

void Serve(Task& task) {
  bench::EndWithParent();
  std::optional<Member> member;
  const auto answer = [&](const Json& message) -> absl::StatusOr<Json> {
    if (!member) {
      ASSIGN_OR_RETURN(member, MemberFrom(message.at("member")));
    }
    return task.Answer(*member, message.at("request"));
  };
  while (true) {
    const absl::StatusOr<Packet> packet =
        ReceivePacket(bench::kChannelToParent, absl::InfiniteDuration());
    if (!packet.ok()) return;
    const absl::StatusOr<Json> value = answer(Json::parse(packet->bytes));
    const std::string message =
        MessageOf(value.status()).substr(0, kMaxMessageBytes);
    const Json reply = value.ok() ? Json{{"value", *value}}
                                  : Json{{"code", value.status().raw_code()},
                                         {"message", message}};
    if (!Send(bench::kChannelToParent, reply).ok()) return;
  }
}

Crew::Crew(std::string task, Settings settings, std::vector<Device> devices)
    : task_(std::move(task)),
      settings_(std::move(settings)),
      devices_(std::move(devices)) {}

Crew::Crew(std::string task, const Plan& plan)
    : task_(std::move(task)), settings_(plan.settings), sharing_(plan.sharing) {
  for (int rank = 0; rank < plan.ranks; ++rank) {
    devices_.push_back(plan.DeviceOf(rank));
  }
}

Crew::Answers Crew::AskEach(const Json& request) {
  Exchange(request, /*together=*/false);
  return answers_;
}

absl::StatusOr<std::vector<Json>> Crew::AskAll(const Json& request) {
  const absl::Time start = absl::Now();
  Exchange(request, /*together=*/true);
  if (absl::Status failure = Explain(); !failure.ok()) {
    hangs_ += absl::Now() - start > settings_.timeout / 2;
    Kill();
    return failure;
  }
  std::vector<Json> values;
  values.reserve(answers_.size());
  for (const absl::StatusOr<Json>& answer : answers_) values.push_back(*answer);
  return values;
}

absl::StatusOr<Json> Crew::Ask(const Json& request) {
  ASSIGN_OR_RETURN(const std::vector<Json> values, AskAll(request));
  return values.front();
}

void Crew::Kill() {
  processes_.Kill();
  answers_.clear();
}

void Crew::Start() {
  group_name_ = settings_.prefix + RandomToken();
  absl::Status status;
  for (int rank = 0; rank < std::ssize(devices_); ++rank) {
    // NCCL logs to standard output, which is for the report alone.
    if (status.ok()) {
      status = processes_.Add({kMemberFlag, task_}, STDERR_FILENO,
                              EnvironmentFor(sharing_, rank));
    }
    answers_.push_back(status.ok() ? absl::StatusOr<Json>(Json()) : status);
  }
}

void Crew::Exchange(const Json& request, bool together) {
  if (answers_.empty()) Start();
  std::set<int> awaited;
  for (int rank = 0; rank < std::ssize(devices_); ++rank) {
    if (!answers_[rank].ok()) continue;
    const Json who = {
        {"prefix", settings_.prefix},
        {"bytes", settings_.bytes},
        {"milliseconds", absl::ToInt64Milliseconds(settings_.timeout)},
        {"device", devices_[rank].ToString()},
        {"rank", rank},
        {"size", devices_.size()},
        {"group", group_name_}};
    // If it has died, its channel says so below.
    Send(processes_.channel(rank), {{"member", who}, {"request", request}})
        .IgnoreError();
    awaited.insert(rank);
  }
  const absl::Time start = absl::Now();
  absl::Time deadline = start + settings_.timeout;
  while (!awaited.empty()) {
    const absl::StatusOr<int> rank = processes_.AwaitAny(awaited, deadline);
    if (!rank.ok()) break;
    awaited.erase(*rank);
    answers_[*rank] = Receive(*rank);
    if (together && !answers_[*rank].ok()) {
      deadline = std::min(deadline, absl::Now() + kLastWords);
    }
  }
  for (const int rank : awaited) {
    answers_[rank] = absl::Status(
        kSilent,
        absl::StrCat(
            "its process did not answer within ",
            absl::FormatDuration(
                absl::Trunc(deadline - start, absl::Seconds(1))),
            "; look for a stuck GPU with nvidia-smi, or raise --timeout"));
  }
}

absl::StatusOr<Json> Crew::Receive(int rank) {
  const absl::StatusOr<Packet> packet =
      ReceivePacket(processes_.channel(rank), absl::ZeroDuration());
  if (!packet.ok()) {
    ASSIGN_OR_RETURN(const int code, processes_.ExitCode(rank));
    return absl::AbortedError(
        code > 128 ? absl::StrCat("its process died of signal ", code - 128,
                                  " (", strsignal(code - 128), ")")
                   : absl::StrCat("its process exited with status ", code));
  }
  const Json reply = Json::parse(packet->bytes);
  if (reply.contains("value")) return reply.at("value");
  return absl::Status(reply.at("code").get<absl::StatusCode>(),
                      reply.at("message").get<std::string>());
}

absl::Status Crew::Explain() const {
  absl::Status cause;
  std::vector<size_t> silent;
  for (size_t rank = 0; rank < answers_.size(); ++rank) {
    const absl::Status& failure = answers_[rank].status();
    if (failure.ok()) continue;
    if (answers_.size() == 1) return failure;
    if (failure.code() == kSilent) silent.push_back(rank);
    if (cause.ok() || Remoteness(failure) < Remoteness(cause)) {
      cause = WithContext(failure, absl::StrCat("rank ", rank, " on ",
                                                devices_[rank].ToString()));
    }
  }
  if (silent.empty()) return cause;
  return {cause.code(), absl::StrCat(cause.message(), " (silent ranks: ",
                                     absl::StrJoin(silent, ", "), ")")};
}

}  // namespace gpumemd::selftest
