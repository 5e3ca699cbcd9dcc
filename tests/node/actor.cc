// A client that tests drive: one command a line on standard input, and for
// each a line "ok RESULT" or "error CODE MESSAGE", after any "note TEXT".
#include <grp.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstring>
#include <iostream>
#include <optional>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "client/memory/custody.h"
#include "client/memory/local_devices.h"
#include "gpumemd/client.h"
#include "platform/socket.h"
#include "platform/status_macros.h"

namespace gpumemd {
namespace {

using Result = absl::StatusOr<std::string>;

bool is_forked_child = false;

// Words, and options such as "durable" and "wait=5".
class Command {
 public:
  explicit Command(const std::string& line)
      : words_(absl::StrSplit(line, ' ')) {}

  const std::string& operator[](size_t i) const { return words_.at(i); }
  int64_t Number(size_t i) const { return std::stoll(words_.at(i)); }
  bool Has(const std::string& flag) const {
    return std::ranges::count(words_, flag) > 0;
  }
  std::string Option(const std::string& key) const {
    for (const std::string& word : words_) {
      if (word.starts_with(key + "=")) return word.substr(key.size() + 1);
    }
    return "";
  }
  absl::Duration Seconds(const std::string& key, absl::Duration unset) const {
    return Option(key).empty() ? unset : absl::Seconds(std::stod(Option(key)));
  }

 private:
  std::vector<std::string> words_;
};

void Say(const std::string& line) { std::cout << line << '\n' << std::flush; }

Result Done(const absl::Status& status) {
  RETURN_IF_ERROR(status);
  return "";
}

PoolOptions OptionsOf(const Command& command) {
  PoolOptions options{
      .durable = command.Has("durable"),
      .read_only = command.Has("read_only"),
      .adopt = command.Has("adopt"),
      .wait = command.Seconds("wait", absl::ZeroDuration()),
      .on_wait =
          [last = std::string()](std::string_view reason) mutable {
            if (last != reason) Say("note " + (last = reason));
            return true;
          },
      .shared_with =
          absl::StrSplit(command.Option("share"), ',', absl::SkipEmpty()),
      .ttl = command.Seconds("ttl", absl::InfiniteDuration()),
      .staged = command.Has("staged"),
      .owner = command.Option("owner")};
  for (const char* label : {"job", "rank", "ranks", "part"}) {
    const std::string value = command.Option(label);
    if (!value.empty()) options.labels[label] = value;
  }
  if (command.Has("cache")) options.labels["gpumemd/cache"] = "";
  return options;
}

absl::Status Fill(const Tensor& tensor, int64_t value, Device from) {
  ASSIGN_OR_RETURN(LocalDevice* const device, LocalDeviceOf(from));
  const std::string bytes(tensor.bytes(), static_cast<char>(value));
  return device->Copy(tensor.data(), bytes.data(), bytes.size());
}

absl::Status CreateFilled(Pool& pool, const std::string& name, int64_t value) {
  ASSIGN_OR_RETURN(const Tensor tensor,
                   pool.GetOrCreateTensor({name, DType::kUInt8, {3 << 20}}));
  return Fill(tensor, value, tensor.device());
}

// The value of all its bytes, or "mixed".
Result Read(const Tensor& tensor, Device from) {
  ASSIGN_OR_RETURN(LocalDevice* const device, LocalDeviceOf(from));
  std::string bytes(tensor.bytes(), '\0');
  RETURN_IF_ERROR(device->Copy(bytes.data(), tensor.data(), bytes.size()));
  if (bytes.find_first_not_of(bytes[0]) != std::string::npos) return "mixed";
  return std::to_string(static_cast<uint8_t>(bytes[0]));
}

class Actor {
 public:
  Result Run(const Command& command) {
    const std::string& verb = command[0];
    if (verb == "open" || verb == "share") return Open(command);
    if (verb == "become") return Become(command.Number(1));
    if (verb == "fork") return Fork(command);
    if (verb == "gpus") return std::to_string(Device::GpuCount());
    if (verb == "connect") return Done(Client::Connect().status());
    if (verb == "work" && command.Has("all")) return WorkOnAll();
    if (!pool_) return absl::FailedPreconditionError("no pool is open");
    if (verb == "keep") return kept_.push_back(*pool_), "";
    if (verb == "mend") return Mend(*pool_);
    if (verb == "close") {
      observing_.reset();
      blocks_.clear();
      pool_.reset();
      return "";
    }
    if (verb == "fill" || verb == "read" || verb == "address" ||
        verb == "imported" || verb == "store") {
      return OnTensor(command);
    }
    return OnPool(command, *pool_);
  }

 private:
  Result Open(const Command& command) {
    ASSIGN_OR_RETURN(Client client, Client::Connect());
    ASSIGN_OR_RETURN(const Device device, Device::Parse(command[2]));
    if (command.Has("lost")) {
      ASSIGN_OR_RETURN(
          pool_, MakeLostPool(client, command[1], device, OptionsOf(command)));
      return "";
    }
    if (command[0] == "open") {
      ASSIGN_OR_RETURN(pool_,
                       client.OpenPool(command[1], device, OptionsOf(command)));
      return "";
    }
    ASSIGN_OR_RETURN(pool_,
                     client.OpenShared(command[1], device, OptionsOf(command)));
    if (pool_->read_only()) return "mapped";
    const int64_t value = std::stoll(command.Option("value"));
    RETURN_IF_ERROR(CreateFilled(*pool_, "a", value));
    if (command.Has("stall")) {
      Say("note loading");
      AwaitReadable(STDIN_FILENO, absl::InfiniteDuration());
    }
    RETURN_IF_ERROR(CreateFilled(*pool_, "b", value));
    RETURN_IF_ERROR(pool_->FinishLoading());
    return "loaded";
  }

  static Result WorkOnAll() {
    ASSIGN_OR_RETURN(Client client, Client::Connect());
    while (!AwaitReadable(STDIN_FILENO, absl::Milliseconds(2))) {
      RETURN_IF_ERROR(client.SafePoint());
    }
    return "";
  }

  // Undoes the loss of a pool in custody, as a run does.
  static Result Mend(Pool& pool) {
    ASSIGN_OR_RETURN(Client client, Client::Connect());
    ASSIGN_OR_RETURN(const Standing standing, AskStanding(pool));
    RETURN_IF_ERROR(Reclaim(client, pool, standing));
    return Done(HandBack(pool));
  }

  static Result Become(uid_t user) {
    if (setgroups(0, nullptr) != 0 || setgid(user) != 0 || setuid(user) != 0) {
      return absl::PermissionDeniedError("cannot change user");
    }
    return "";
  }

  // "fork exit": the child destroys what it has inherited, and exits.
  // "fork stay": it lives on. "fork unseen": so too, and no handler runs, as if
  // the library had not been loaded yet.
  Result Fork(const Command& command) {
    const pid_t child =
        command.Has("unseen")
            ? static_cast<pid_t>(syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0))
            : fork();
    if (child == 0 && command.Has("exit")) {
      is_forked_child = true;
      const bool refused = !pool_->Allocate(1).ok() && !Client::Connect().ok();
      for (void* block : blocks_) pool_->Free(block).IgnoreError();
      pool_.reset();
      std::exit(refused ? 0 : 1);
    }
    if (child == 0) {
      close(STDOUT_FILENO);
      sleep(120);
      _exit(0);
    }
    if (!command.Has("exit")) return std::to_string(child);
    int status = 0;
    waitpid(child, &status, 0);
    return std::to_string(status);
  }

  Result OnTensor(const Command& command) {
    ASSIGN_OR_RETURN(const Tensor tensor, pool_->FindTensor(command[1]));
    // The device that does the copying.
    Device from = tensor.device();
    if (!command.Option("from").empty()) {
      ASSIGN_OR_RETURN(from, Device::Parse(command.Option("from")));
    }
    if (command[0] == "fill")
      return Done(Fill(tensor, command.Number(2), from));
    if (command[0] == "store") {
      const std::array words = {command.Number(2), command.Number(3),
                                command.Number(4)};
      std::memcpy(tensor.data(), words.data(), sizeof(words));
      return "";
    }
    if (command[0] == "read") return Read(tensor, from);
    if (command[0] == "imported") return tensor.imported() ? "yes" : "no";
    return absl::StrFormat("%p", tensor.data());
  }

  Result OnPool(const Command& command, Pool& pool) {
    const std::string& verb = command[0];
    if (verb == "delete") return Done(pool.Delete());
    if (verb == "custody") {
      return Done(TakeCustody(pool, {}, absl::InfiniteDuration()));
    }
    if (verb == "publish") return Done(pool.Publish());
    if (verb == "rehome") return Done(pool.Rehome());
    if (verb == "wake") return Done(pool.Wake().status());
    if (verb == "asleep") return pool.asleep() ? "yes" : "no";
    if (verb == "suspect") return pool.suspect();
    if (verb == "request") {
      return Done(pool.PostRequest(command.Number(1), absl::Seconds(30)));
    }
    if (verb == "requests") return absl::StrJoin(pool.PendingRequests(), ",");
    if (verb == "create") {
      return Done(pool.GetOrCreateTensor(
                          {command[1], DType::kUInt8, {command.Number(2)}})
                      .status());
    }
    if (verb == "list") {
      ASSIGN_OR_RETURN(const std::vector<Tensor> tensors, pool.ListTensors());
      return absl::StrJoin(tensors, ",", [](std::string* out, const Tensor& t) {
        out->append(t.spec().name);
      });
    }
    if (verb == "allocate") {
      ASSIGN_OR_RETURN(void* block, pool.Allocate(command.Number(1)));
      blocks_.push_back(block);
      return "";
    }
    if (verb == "trim") {
      for (void* block : std::exchange(blocks_, {})) {
        RETURN_IF_ERROR(pool.Free(block));
      }
      return Done(pool.Trim());
    }
    if (verb == "version") {
      ASSIGN_OR_RETURN(
          const uint64_t version,
          pool.WaitForVersion(command.Number(1),
                              command.Seconds("wait", absl::Minutes(1))));
      return std::to_string(version);
    }
    if (verb == "sleep") {
      return Done(pool.Sleep({command.Has("discard"),
                              command.Seconds("wait", absl::Minutes(1))})
                      .status());
    }
    if (verb == "observe") {
      observing_ =
          pool.Observe({[](const SegmentView&) { Say("note map"); },
                        [](const SegmentView&) { Say("note unmap"); }});
      return "";
    }
    if (verb == "safe_point") return Done(pool.SafePoint());
    // Passes safe points until the next command comes.
    if (verb == "work") {
      while (!AwaitReadable(STDIN_FILENO, absl::Milliseconds(2))) {
        RETURN_IF_ERROR(pool.SafePoint());
      }
      return "";
    }
    return absl::InvalidArgumentError("unknown command " + verb);
  }

  std::optional<Pool> pool_;
  std::vector<Pool> kept_;
  std::vector<void*> blocks_;
  std::shared_ptr<void> observing_;
};

// Unbuffered, so that polling sees the next line.
bool ReadLine(std::string& line) {
  line.clear();
  for (char next = 0; read(STDIN_FILENO, &next, 1) == 1; line += next) {
    if (next == '\n') return true;
  }
  return false;
}

}  // namespace
}  // namespace gpumemd

// To LeakSanitizer, a child has leaked what its parent's threads held.
extern "C" int __lsan_is_turned_off() {
  return gpumemd::is_forked_child ? 1 : 0;
}

// NOLINTNEXTLINE(bugprone-exception-escape): a bad command should be loud.
int main() {
  // Static, so that an open pool is destroyed as late as a user's can be.
  static gpumemd::Actor actor;
  for (std::string line; gpumemd::ReadLine(line);) {
    const gpumemd::Result result = actor.Run(gpumemd::Command(line));
    gpumemd::Say(result.ok() ? "ok " + *result
                             : absl::StrFormat("error %s %s",
                                               absl::StatusCodeToString(
                                                   result.status().code()),
                                               result.status().message()));
  }
}
