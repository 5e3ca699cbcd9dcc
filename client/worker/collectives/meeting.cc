// The exchange, version 1. Each line is one tcp::Message.
//
//   rank 0:  "gpumemd-meeting/1 TOKEN NAME"
//   rank r:  r, the group's size, SECRET
//   rank 0:  why the meeting failed (empty if it did not), rank 0's address
//   rank r:  one string for each rank
//   rank 0:  one string from each rank
//
// A notice is "HOST:PORT TOKEN SECRET", and both are new for each meeting. A
// rank says nothing until it has heard the token, so a stale notice does no
// harm; the secret shows that it could read the notice. At a fixed address
// there is no notice, and both are empty.

#include "client/worker/collectives/meeting.h"

#include <poll.h>

#include <algorithm>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "client/worker/collectives/notice_boards.h"
#include "client/worker/collectives/tcp.h"
#include "platform/socket.h"
#include "platform/status_macros.h"
#include "platform/text.h"

namespace gpumemd {
namespace {

constexpr size_t kMaxNameBytes = 128;
// For one step of a handshake, after which a rank tries again.
constexpr absl::Duration kPatience = absl::Seconds(5);
constexpr absl::Duration kQuietWait = absl::Seconds(3);

std::string Greeting(const std::string& token, const std::string& name) {
  return absl::StrCat("gpumemd-meeting/1 ", token, " ", name);
}

absl::Status CouldNotMeet(const absl::Status& cause) {
  return absl::UnavailableError(absl::StrCat(
      "the ranks could not meet (", cause.message(),
      "); check that all were started, with one size, name and rendezvous"));
}

absl::Status Missing(const std::vector<UniqueFd>& links) {
  constexpr size_t kListed = 8;
  std::vector<std::string> ranks;
  for (size_t rank = 1; rank < links.size(); ++rank) {
    if (links[rank].valid() || ranks.size() > kListed) continue;
    ranks.push_back(ranks.size() < kListed ? absl::StrCat(rank) : "...");
  }
  return absl::UnavailableError(absl::StrCat(
      "these ranks did not come in time: ", absl::StrJoin(ranks, ", ")));
}

// Puts a visitor in its rank's place. One that is no rank is dropped.
absl::Status Seat(UniqueFd visitor, const std::string& secret,
                  std::vector<UniqueFd>& links) {
  const absl::Time deadline = absl::Now() + kPatience;
  const auto hello = tcp::Receive(visitor.get(), deadline);
  size_t rank = 0;
  size_t size = 0;
  if (!hello.ok() || hello->size() != 3 || hello->back() != secret ||
      !absl::SimpleAtoi((*hello)[0], &rank) ||
      !absl::SimpleAtoi((*hello)[1], &size) || rank == 0 || rank >= size) {
    return absl::OkStatus();
  }
  std::string fault;
  if (size != links.size()) {
    fault = absl::StrCat("rank ", rank, " expects ", size,
                         " ranks, and rank 0 expects ", links.size());
  } else if (links[rank].valid() &&
             !AwaitReadable(links[rank].get(), absl::ZeroDuration())) {
    fault = absl::StrCat("two processes are rank ", rank);
  } else {
    links[rank] = std::move(visitor);
    return absl::OkStatus();
  }
  tcp::Send(visitor.get(), {fault, ""}, deadline).IgnoreError();
  return absl::UnavailableError(fault);
}

// Connects, and says who this is if the right meeting answers.
absl::StatusOr<UniqueFd> Knock(const CommunicatorOptions& options,
                               const std::string& notice, absl::Time deadline) {
  if (notice.empty()) return absl::UnavailableError("rank 0 has not come");
  std::vector<std::string> parts = absl::StrSplit(notice, ' ');
  parts.resize(3);
  ASSIGN_OR_RETURN(const auto endpoint, tcp::Endpoint::Parse(parts[0]));
  deadline = std::min(deadline, absl::Now() + kPatience);
  ASSIGN_OR_RETURN(UniqueFd link, tcp::Connect(endpoint, deadline));
  ASSIGN_OR_RETURN(const auto greeting, tcp::Receive(link.get(), deadline));
  if (greeting != tcp::Message{Greeting(parts[1], options.name)}) {
    return absl::UnavailableError(
        absl::StrCat("another group meets at ", Printable(parts[0])));
  }
  RETURN_IF_ERROR(tcp::Send(
      link.get(),
      {absl::StrCat(options.rank), absl::StrCat(options.size), parts[2]},
      deadline));
  return link;
}

}  // namespace

absl::StatusOr<Meeting> Meeting::Attend(const CommunicatorOptions& options) {
  if (options.name.size() > kMaxNameBytes || !IsPlainText(options.name)) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the group's name ", Quote(options.name),
        " must be plain text of at most ", kMaxNameBytes, " bytes"));
  }
  Meeting meeting(options);
  RETURN_IF_ERROR(options.rank == 0 ? meeting.Host(options)
                                    : meeting.Visit(options));
  // Rank 0 has seen where the others reached it.
  if (options.rank != 0 && !options.address.empty()) {
    meeting.address_ = options.address;
  }
  return meeting;
}

absl::Status Meeting::KeepWaiting() const {
  if (!on_wait_ || absl::Now() - start_ < kQuietWait ||
      on_wait_(
          absl::StrCat("rank ", rank_, " of ", size_, " for the others"))) {
    return absl::OkStatus();
  }
  return absl::CancelledError(absl::StrCat("rank ", rank_, " gave up"));
}

absl::Status Meeting::Host(const CommunicatorOptions& options) {
  tcp::Endpoint place = {options.address.empty() ? "127.0.0.1"
                                                 : options.address};
  NoticeBoard board;
  if (options.rendezvous_address.empty()) {
    ASSIGN_OR_RETURN(board, OpenNoticeBoard(options));
  } else {
    ASSIGN_OR_RETURN(place, tcp::Endpoint::Parse(options.rendezvous_address));
  }
  absl::Status outcome;
  {
    ASSIGN_OR_RETURN(const UniqueFd listener, tcp::Listen(place));
    const std::string token = board.post ? RandomToken() : "";
    const std::string secret = board.post ? RandomToken() : "";
    place.port = tcp::LocalEnd(listener.get()).port;
    if (board.post) {
      RETURN_IF_ERROR(
          board.post(absl::StrCat(place.ToString(), " ", token, " ", secret)));
    }
    outcome = Gather(listener.get(), Greeting(token, options.name), secret);
    // A notice that stays up is merely stale.
    if (board.post) board.post("").IgnoreError();
  }
  for (const UniqueFd& link : links_) {
    if (link.valid() && (address_.empty() || tcp::IsLoopback(address_))) {
      address_ = tcp::LocalEnd(link.get()).host;
    }
  }
  for (const UniqueFd& link : links_) {
    if (!link.valid()) continue;
    // A rank that has died meanwhile shows in Swap.
    tcp::Send(link.get(), {std::string(outcome.message()), address_},
              absl::Now() + kPatience)
        .IgnoreError();
  }
  return absl::IsUnavailable(outcome) ? CouldNotMeet(outcome) : outcome;
}

absl::Status Meeting::Gather(int listener, const std::string& greeting,
                             const std::string& secret) {
  const absl::Time deadline = absl::Now() + timeout_;
  links_.resize(size_);
  std::vector<UniqueFd> visitors;
  while (true) {
    // A seated rank has nothing to say, so one that is readable has died.
    std::vector<pollfd> watched;
    watched.reserve(links_.size() + visitors.size());
    for (const UniqueFd& link : links_) watched.push_back({link.get(), POLLIN});
    for (const UniqueFd& link : visitors) {
      watched.push_back({link.get(), POLLIN});
    }
    watched[0].fd = listener;
    const bool full = std::ranges::count_if(links_, &UniqueFd::valid) + 1 ==
                      std::ssize(links_);
    if (full) return absl::OkStatus();
    if (absl::Now() >= deadline) return Missing(links_);
    RETURN_IF_ERROR(KeepWaiting());
    poll(watched.data(), watched.size(), 20);
    for (int rank = 1; rank < size_; ++rank) {
      if (watched[rank].revents != 0) links_[rank].Reset();
    }
    for (size_t i = 0; i < visitors.size(); ++i) {
      if (watched[size_ + i].revents == 0) continue;
      RETURN_IF_ERROR(Seat(std::move(visitors[i]), secret, links_));
    }
    std::erase_if(visitors, [](const UniqueFd& link) { return !link.valid(); });
    for (UniqueFd link; (link = Accept(listener)).valid();) {
      if (tcp::Send(link.get(), {greeting}, deadline).ok()) {
        visitors.push_back(std::move(link));
      }
    }
  }
}

absl::Status Meeting::Visit(const CommunicatorOptions& options) {
  NoticeBoard board;
  if (options.rendezvous_address.empty()) {
    ASSIGN_OR_RETURN(board, OpenNoticeBoard(options));
  } else {
    RETURN_IF_ERROR(tcp::Endpoint::Parse(options.rendezvous_address).status());
  }
  const absl::Time deadline = absl::Now() + timeout_;
  absl::Duration pause = absl::Milliseconds(2);
  while (true) {
    std::string notice = options.rendezvous_address;
    if (board.read) {
      ASSIGN_OR_RETURN(notice, board.read());
    }
    auto link = Knock(options, notice, deadline);
    do {
      RETURN_IF_ERROR(KeepWaiting());
    } while (link.ok() && absl::Now() < deadline &&
             !AwaitReadable(link->get(), absl::Milliseconds(100)));
    const auto verdict =
        link.ok() ? tcp::Receive(link->get(), deadline) : link.status();
    if (verdict.ok() && verdict->size() == 2) {
      const std::string& fault = verdict->front();
      if (!fault.empty()) {
        return CouldNotMeet(absl::UnavailableError(Printable(fault)));
      }
      // A rank on rank 0's node may have come by loopback while others did not.
      address_ = tcp::LocalEnd(link->get()).host;
      if (tcp::IsLoopback(address_)) address_ = verdict->back();
      links_.push_back(*std::move(link));
      return absl::OkStatus();
    }
    if (absl::Now() + pause >= deadline) {
      return CouldNotMeet(
          link.ok() ? absl::UnavailableError("rank 0 still waited for others")
                    : link.status());
    }
    absl::SleepFor(pause);
    pause = std::min(2 * pause, absl::Milliseconds(200));
  }
}

absl::StatusOr<std::vector<std::string>> Meeting::Swap(
    const std::vector<std::string>& outgoing) {
  const absl::Time deadline = absl::Now() + timeout_;
  const auto receive = [&](int rank) -> absl::StatusOr<tcp::Message> {
    auto row = tcp::Receive(links_[rank].get(), deadline);
    if (row.ok() && std::ssize(*row) == size_) return row;
    return CouldNotMeet(absl::UnavailableError(
        absl::StrCat("rank ", rank, " left the meeting")));
  };
  // A failed send shows in the receive that follows, here or in Gloo.
  if (rank_ != 0) {
    tcp::Send(links_[0].get(), outgoing, deadline).IgnoreError();
    return receive(0);
  }
  std::vector<tcp::Message> rows = {outgoing};
  for (int rank = 1; rank < size_; ++rank) {
    ASSIGN_OR_RETURN(rows.emplace_back(), receive(rank));
  }
  tcp::Message column;
  for (int rank = size_ - 1; rank >= 0; --rank) {
    column.clear();
    for (tcp::Message& row : rows) column.push_back(std::move(row[rank]));
    if (rank > 0) tcp::Send(links_[rank].get(), column, deadline).IgnoreError();
  }
  return column;
}

}  // namespace gpumemd
