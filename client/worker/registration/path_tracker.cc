#include "client/worker/registration/path_tracker.h"

#include <algorithm>
#include <charconv>
#include <vector>

#include "absl/strings/str_format.h"
#include "platform/text.h"

namespace gpumemd {
namespace {

constexpr size_t kRecentCalls = 4096;
constexpr std::array<size_t, 2> kSides = {0, 1};

bool Has(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

// The word that follows `key`; empty without one.
std::string_view WordAfter(std::string_view text, std::string_view key) {
  const size_t at = text.find(key);
  if (at == std::string_view::npos) return {};
  text.remove_prefix(at + key.size());
  return text.substr(0, text.find(' '));
}

// Decimal, or a pointer as printf writes it. 0 without one.
uint64_t NumberAfter(std::string_view text, std::string_view key) {
  std::string_view word = WordAfter(text, key);
  const bool hex = word.starts_with("0x");
  if (hex) word.remove_prefix(2);
  uint64_t number = 0;
  std::from_chars(word.begin(), word.end(), number, hex ? 16 : 10);
  return number;
}

std::string_view CollectiveOf(std::string_view message) {
  return message.substr(0, message.find_first_of(": "));
}

// By ncclDataType_t.
uint64_t ElementBytes(uint64_t type) {
  constexpr std::array<uint8_t, 10> kBytes = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
  return type < kBytes.size() ? kBytes[type] : 1;
}

uintptr_t Address(const void* pointer) {
  return reinterpret_cast<uintptr_t>(pointer);
}

size_t Index(BufferPath path) { return static_cast<size_t>(path); }

// A line about a call's use of a registration: its words, and those before the
// address.
struct Sign {
  std::string_view words;
  std::string_view address;
  BufferPath path;
  std::string_view refused;
};

// NCCL 2.19 to 2.32. The first that matches counts.
constexpr auto kSigns = std::to_array<Sign>({
    {"failed to IPC register", "userbuff ", {}, "peers"},
    {"failed to NET register", "userbuff ", {}, "the network card"},
    {"COLLNET failed to register", "userbuff ", {}, "the network card"},
    {"failed to NVLS register", "", {}, "NVLS"},
    {"NVLS UB fell back", "", {}, "NVLS"},
    {"IPC register buffer", "buffer ", BufferPath::kPeer},
    {"IPC reuse buffer", "buffer ", BufferPath::kPeer},
    {"NET register userbuff", "userbuff ", BufferPath::kNetwork},
    {"NET reuse register userbuff", "userbuff ", BufferPath::kNetwork},
    {"NET reuse buffer", "buffer ", BufferPath::kNetwork},
    {"registered NVLS sendbuff", "", BufferPath::kNvls},
    {"NVLS UB registered", "", BufferPath::kNvls},
});

}  // namespace

void PathTracker::Add(const Range& range) {
  auto& history = ranges_[{Address(range.comm), Address(range.data)}];
  if (history == nullptr) history = std::make_shared<History>(History{range});
  history->range.window |= range.window;
  ++history->holders;
}

void PathTracker::Remove(const Range& range) {
  const auto found = ranges_.find({Address(range.comm), Address(range.data)});
  if (found != ranges_.end() && --found->second->holders == 0) {
    ranges_.erase(found);
  }
}

void PathTracker::Feed(std::string_view message) {
  if (Has(message, ": opCount ")) {
    OnCall(message);
  } else if (Has(message, " Bytes -> Algo ")) {
    OnOrdinaryKernel(message);
  } else if (Has(message, "[Symmetric]: ") || Has(message, "[Copy Engine]: ")) {
    OnSymmetricKernel(message);
  } else if (message.starts_with("rank ")) {
    OnRegistration(message);
  }
}

void PathTracker::Describe(const Range& range, BufferReport& report) const {
  report.path = BufferPath::kUnused;
  report.calls = report.calls_on_path = 0;
  report.reason = "no collective has used it since it was registered";
  const auto found = ranges_.find({Address(range.comm), Address(range.data)});
  if (found == ranges_.end()) return;
  const History& history = *found->second;
  // The worst calls have the most to explain.
  for (size_t path = kPaths - 1; path > 0; --path) {
    if (history.calls[path] == 0) continue;
    if (report.calls == 0) {
      report.path = static_cast<BufferPath>(path);
      report.calls_on_path = history.calls[path];
    }
    report.calls += history.calls[path];
    for (const auto& example :
         {history.earlier_examples[path], history.examples[path]}) {
      if (const auto taken = static_cast<BufferPath>(path);
          example.IsOn(taken)) {
        report.reason = Explain(*example.outcome, taken, range);
      }
    }
  }
}

void PathTracker::OnCall(std::string_view message) {
  const uintptr_t comm = NumberAfter(message, " comm ");
  Call call{.buffers = {NumberAfter(message, " sendbuff "),
                        NumberAfter(message, " recvbuff ")}};
  call.outcome = std::make_shared<Outcome>(
      Outcome{.collective = std::string(CollectiveOf(message)),
              .bytes = NumberAfter(message, " count ") *
                       ElementBytes(NumberAfter(message, " datatype ")),
              .in_place = call.buffers[0] == call.buffers[1],
              .ranks = static_cast<int>(NumberAfter(message, "[nranks="))});
  if (call.outcome->bytes == 0) return;
  call.histories = {Find(comm, call.buffers[0]), Find(comm, call.buffers[1])};
  if (call.histories[0] == call.histories[1]) call.histories[1] = nullptr;
  const bool window =
      std::ranges::any_of(call.histories, [](const auto& history) {
        return history != nullptr && history->range.window;
      });
  // A sender can write to its peer's registered buffer without a word.
  const bool silent =
      window || call.outcome->ranks == 1 || call.outcome->collective == "Send";
  for (const size_t side : kSides) {
    Count(call, side, silent ? BufferPath::kUnknown : BufferPath::kStaged);
  }
  if (recent_.size() == kRecentCalls) recent_.pop_back();
  recent_.push_front(std::move(call));
}

void PathTracker::OnSymmetricKernel(std::string_view message) {
  const uint64_t works = std::max<uint64_t>(1, NumberAfter(message, "nWorks "));
  const uint64_t bytes = NumberAfter(message, "]: ");
  const bool per_rank = Has(message, "[Symmetric]");
  std::vector<Call*> calls;
  uint64_t total = 0;
  for (Call& call : recent_) {
    if (calls.size() == works) break;
    const Outcome& outcome = *call.outcome;
    const bool of_other_rank =
        std::ranges::any_of(call.histories, [](const auto& history) {
          return history != nullptr && history->range.rank != 0;
        });
    if (outcome.kernel_seen || of_other_rank ||
        outcome.collective != CollectiveOf(message)) {
      continue;
    }
    if (works == 1 && outcome.bytes != bytes &&
        (per_rank || outcome.bytes * outcome.ranks != bytes)) {
      continue;
    }
    calls.push_back(&call);
    total += outcome.bytes;
  }
  if (works > 1 && total != bytes) return;
  for (Call* call : calls) {
    call->outcome->kernel_seen = true;
    if (std::ranges::max(call->outcome->paths) == BufferPath::kUnknown) {
      RaiseBoth(*call, BufferPath::kSymmetric);
    }
  }
}

void PathTracker::OnOrdinaryKernel(std::string_view message) {
  const uint64_t bytes = NumberAfter(message, ": ");
  const auto call = std::ranges::find_if(recent_, [&](const Call& candidate) {
    const Outcome& outcome = *candidate.outcome;
    return !outcome.kernel_seen &&
           outcome.collective == CollectiveOf(message) &&
           (outcome.bytes == bytes || outcome.bytes * outcome.ranks == bytes);
  });
  if (call == recent_.end()) return;
  call->outcome->kernel_seen = true;
  call->outcome->algorithm = WordAfter(message, " Algo ");
  call->outcome->protocol = WordAfter(message, " proto ");
  RaiseBoth(*call, BufferPath::kStaged);
}

void PathTracker::OnRegistration(std::string_view message) {
  const auto* const sign = std::ranges::find_if(
      kSigns, [&](const Sign& known) { return Has(message, known.words); });
  if (sign == kSigns.end()) return;
  uintptr_t address =
      NumberAfter(message, sign->address.empty() ? "recvbuff " : sign->address);
  if (address == 0) address = NumberAfter(message, "sendbuff ");
  const auto owns = [&](const std::shared_ptr<History>& history) {
    return history != nullptr &&
           address - Address(history->range.data) < history->range.bytes;
  };
  auto call = std::ranges::find_if(recent_, [&](const Call& candidate) {
    return std::ranges::count(candidate.buffers, address) > 0;
  });
  // An all-to-all registers the part for each peer.
  if (call == recent_.end() ||
      (recent_.front().outcome->collective == "AlltoAll" &&
       std::ranges::any_of(recent_.front().histories, owns))) {
    call = std::ranges::find_if(recent_, [&](const Call& candidate) {
      return std::ranges::any_of(candidate.histories, owns);
    });
  }
  if (address == 0 || call == recent_.end()) return;
  if (!sign->refused.empty()) {
    call->outcome->refused = sign->refused;
    return RaiseBoth(*call, BufferPath::kStaged);
  }
  // Only a buffer that the line names. One of NVLS can name both.
  for (const uintptr_t named : {address, NumberAfter(message, "sendbuff ")}) {
    address = named;
    for (const size_t side : kSides) {
      if (owns(call->histories[side])) Raise(*call, side, sign->path);
    }
  }
}

std::shared_ptr<PathTracker::History> PathTracker::Find(
    uintptr_t comm, uintptr_t address) const {
  auto found = ranges_.upper_bound({comm, address});
  if (found == ranges_.begin()) return nullptr;
  const auto& [key, history] = *--found;
  return key.first == comm && address - key.second < history->range.bytes
             ? history
             : nullptr;
}

void PathTracker::Count(Call& call, size_t side, BufferPath path) {
  call.outcome->paths[side] = path;
  History* const history = call.histories[side].get();
  if (history == nullptr) return;
  ++history->calls[Index(path)];
  Example& example = history->examples[Index(path)];
  if (example.IsOn(path)) history->earlier_examples[Index(path)] = example;
  example = {call.outcome, side};
}

void PathTracker::Raise(Call& call, size_t side, BufferPath path) {
  const BufferPath before = call.outcome->paths[side];
  if (path <= before) return;
  if (call.histories[side]) --call.histories[side]->calls[Index(before)];
  Count(call, side, path);
}

void PathTracker::RaiseBoth(Call& call, BufferPath path) {
  for (const size_t side : kSides) Raise(call, side, path);
}

std::string PathTracker::Explain(const Outcome& outcome, BufferPath path,
                                 const Range& range) {
  const auto cause = [&]() -> std::string {
    const std::string& collective = outcome.collective;
    if (outcome.ranks == 1) return "a group of one moves nothing";
    if (path == BufferPath::kUnknown) {
      if (collective == "Send") return "only the receiver's log has the path";
      return range.rank == 0
                 ? "NCCL logged no kernel that could be matched with the call"
                 : "NCCL logs symmetric kernels on rank 0 only; see its report";
    }
    if (!outcome.refused.empty()) {
      return "NCCL could not register it with " + outcome.refused;
    }
    if (range.window) {
      return "NCCL chose no symmetric kernel; those need all buffers in "
             "windows, and sum, all-gather or reduce-scatter over NVLink";
    }
    if (path != BufferPath::kStaged) {
      return "symmetric kernels need the pool registered as symmetric";
    }
    if (std::ranges::max(outcome.paths) != path) {
      return "NCCL used only the registration of the call's other buffer";
    }
    if (outcome.protocol.starts_with("LL")) {
      return "NCCL chose the " + outcome.protocol +
             " protocol, which uses no registration; larger messages get one "
             "that does";
    }
    if (collective == "ReduceScatter" || collective == "Reduce" ||
        (collective == "AllReduce" && outcome.in_place)) {
      return std::string("without NVLS, NCCL stages this collective") +
             (collective == "AllReduce" ? " in place" : "") +
             "; register the pool as symmetric";
    }
    return "NCCL used no registration; it does so for small messages, for a "
           "receive buffer that is not registered, and without direct peer "
           "access or GPUDirect RDMA";
  };
  if (path == BufferPath::kSymmetric) return "";
  return absl::StrFormat(
      "%s of %s%s: %s", outcome.collective, FormatBytes(outcome.bytes),
      outcome.algorithm.empty() ? "" : " by " + outcome.algorithm, cause());
}

}  // namespace gpumemd
