#include <fcntl.h>
#include <sys/syscall.h>

#include <algorithm>
#include <csignal>
#include <optional>

#include "absl/strings/str_format.h"
#include "daemon/helper_process.h"
#include "daemon/store/descriptor_store.h"
#include "daemon/store/keeper.h"
#include "daemon/store/keeper.pb.h"
#include "platform/directory.h"
#include "platform/errors.h"
#include "platform/socket.h"
#include "proto/packets.h"

namespace gpumemd {
namespace {

using keeper::Reply;
using keeper::Request;

// Long enough for it to free a whole GPU.
constexpr absl::Duration kPatience = absl::Seconds(30);

class KeeperStore final : public DescriptorStore {
 public:
  explicit KeeperStore(std::string directory)
      : directory_(std::move(directory)) {}
  ~KeeperStore() override {
    if (child_) child_->Abandon();
  }

  Info info() const override {
    return {"keeper", capacity_, pid_, pidfd_.get()};
  }

  absl::StatusOr<std::map<uint64_t, UniqueFd>> Retrieve() override {
    absl::StatusOr<std::map<uint64_t, UniqueFd>> parked = ListRunningKeeper();
    // Any other failure may be that of a keeper with pools: leave it be.
    if (!absl::IsNotFound(parked.status()) &&
        !absl::IsUnavailable(parked.status())) {
      return parked;
    }
    RETURN_IF_ERROR(Replace());
    return std::map<uint64_t, UniqueFd>();
  }

  absl::Status Park(const std::map<uint64_t, int>& descriptors) override {
    for (auto next = descriptors.begin(); next != descriptors.end();) {
      Request request;
      request.set_verb(Request::VERB_PARK);
      std::vector<int> batch;
      for (; next != descriptors.end() && batch.size() < kMaxPacketDescriptors;
           ++next) {
        request.add_keys(next->first);
        batch.push_back(next->second);
      }
      // The keeper reads its socket to the end, even after our death.
      RETURN_IF_ERROR(Tell(request, batch));
    }
    return absl::OkStatus();
  }

  absl::Status Unpark(std::span<const uint64_t> keys) override {
    while (!keys.empty()) {
      const auto batch = keys.first(std::min<size_t>(keys.size(), 1024));
      keys = keys.subspan(batch.size());
      Request request;
      request.set_verb(Request::VERB_UNPARK);
      request.mutable_keys()->Add(batch.begin(), batch.end());
      RETURN_IF_ERROR(Ask(request).status());
    }
    return absl::OkStatus();
  }

  absl::Status Replace() override {
    Dismiss();
    ASSIGN_OR_RETURN(UniqueFd listener,
                     Listen(socket_path(), SOCK_SEQPACKET, 0600));
    ASSIGN_OR_RETURN(socket_, ConnectTo(socket_path(), SOCK_SEQPACKET));
    // It outlives us, and must not hold our caller's pipes open.
    const UniqueFd null(open("/dev/null", O_WRONLY | O_CLOEXEC));
    SpawnOptions options = HelperOptions("keeper", listener.get());
    options.arguments.insert(options.arguments.end(), {"--dir", directory_});
    options.descriptors[STDOUT_FILENO] = null.get();
    options.descriptors[STDERR_FILENO] = null.get();
    options.detach = true;
    ASSIGN_OR_RETURN(Child child, Child::Spawn(options));
    child_.emplace(std::move(child));
    // Or we would not notice if it died before accepting.
    listener.Reset();
    return Greet();
  }

  void Dismiss() override {
    if (pidfd_.valid()) {
      syscall(SYS_pidfd_send_signal, pidfd_.get(), SIGKILL, nullptr, 0);
    }
    socket_.Reset();
    if (pidfd_.valid()) AwaitReadable(pidfd_.get(), kPatience);
    pidfd_.Reset();
    pid_ = 0;
    reply_due_ = false;
    child_.reset();
    unlink(socket_path().c_str());
  }

 private:
  std::string socket_path() const { return directory_ + kKeeperSocket; }

  // Leaves the reply for the next call to read.
  absl::Status Tell(const Request& request,
                    std::span<const int> descriptors = {}) {
    if (!socket_.valid()) return absl::UnavailableError("no keeper runs");
    if (reply_due_) RETURN_IF_ERROR(Hear().status());
    RETURN_IF_ERROR(SendMessage(socket_.get(), request, descriptors));
    reply_due_ = true;
    return absl::OkStatus();
  }

  absl::StatusOr<Received<Reply>> Ask(const Request& request) {
    RETURN_IF_ERROR(Tell(request));
    return Hear();
  }

  absl::StatusOr<Received<Reply>> Hear() {
    reply_due_ = false;
    absl::StatusOr<Received<Reply>> reply =
        ReceiveMessage<Reply>(socket_.get(), kPatience);
    if (!reply.ok()) {
      socket_.Reset();
      return WithContext(reply.status(), "the keeper failed");
    }
    // Not RESOURCE_EXHAUSTED, which says that the keeper has all that it had.
    if (reply->message.code() != 0) {
      return absl::InternalError("the keeper says: " +
                                 reply->message.message());
    }
    return reply;
  }

  absl::Status Greet() {
    Request request;
    request.set_verb(Request::VERB_HELLO);
    ASSIGN_OR_RETURN(Received<Reply> reply, Ask(request));
    if (reply.message.version() != kKeeperProtocolVersion ||
        reply.descriptors.size() != 1) {
      return absl::FailedPreconditionError(absl::StrFormat(
          "the running keeper speaks protocol %d, and this gpumemd %d; run "
          "the gpumemd that started it",
          reply.message.version(), kKeeperProtocolVersion));
    }
    capacity_ = reply.message.capacity();
    pidfd_ = std::move(reply.descriptors[0]);
    pid_ = std::max(0, PidOf(pidfd_.get()).value_or(0));
    return absl::OkStatus();
  }

  absl::StatusOr<std::map<uint64_t, UniqueFd>> ListRunningKeeper() {
    ASSIGN_OR_RETURN(socket_, ConnectTo(socket_path(), SOCK_SEQPACKET));
    RETURN_IF_ERROR(Greet());
    std::map<uint64_t, UniqueFd> parked;
    Request request;
    request.set_verb(Request::VERB_LIST);
    while (true) {
      ASSIGN_OR_RETURN(Received<Reply> reply, Ask(request));
      if (reply.descriptors.empty()) return parked;
      for (int i = 0; i < std::ssize(reply.descriptors); ++i) {
        parked[reply.message.keys(i)] = std::move(reply.descriptors[i]);
      }
      request.set_after(parked.rbegin()->first);
    }
  }

  const std::string directory_;
  UniqueFd socket_;
  bool reply_due_ = false;
  UniqueFd pidfd_;
  pid_t pid_ = 0;
  uint64_t capacity_ = 0;
  // Unset if an earlier daemon started the keeper.
  std::optional<Child> child_;
};

}  // namespace

std::unique_ptr<DescriptorStore> NewKeeperStore(const std::string& directory) {
  return std::make_unique<KeeperStore>(directory);
}

}  // namespace gpumemd
