#include "client/worker/collectives/notice_boards.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "gpumemd/client.h"
#include "platform/status_macros.h"
#include "platform/text.h"
#include "platform/unique_fd.h"

namespace gpumemd {
namespace {

constexpr int64_t kNoticeBytes = 512;

absl::Status PostFile(const std::string& path, const std::string& line) {
  if (line.empty()) {
    unlink(path.c_str());
    return absl::OkStatus();
  }
  std::string draft = path + ".XXXXXX";
  const UniqueFd file(mkostemp(draft.data(), O_CLOEXEC));
  if (file.valid() &&
      write(file.get(), line.data(), line.size()) == std::ssize(line) &&
      rename(draft.c_str(), path.c_str()) == 0) {
    return absl::OkStatus();
  }
  const int error = errno;
  if (file.valid()) unlink(draft.c_str());
  return absl::FailedPreconditionError(
      absl::StrCat("cannot write ", Quote(path), ": ", std::strerror(error),
                   "; choose another rendezvous directory"));
}

// Another user's file is no notice: the directory may be /tmp.
std::string ReadOwnFile(const std::string& path) {
  const UniqueFd file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat facts = {};
  if (fstat(file.get(), &facts) != 0 || facts.st_uid != geteuid()) return "";
  std::array<char, kNoticeBytes + 1> text = {};
  return read(file.get(), text.data(), kNoticeBytes) > 0 ? text.data() : "";
}

absl::StatusOr<NoticeBoard> FileBoard(const CommunicatorOptions& options) {
  std::error_code error;
  if (!std::filesystem::is_directory(options.rendezvous_directory, error)) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the rendezvous directory ", Quote(options.rendezvous_directory),
        " does not exist; create one that all ranks can reach"));
  }
  const std::string path =
      absl::StrCat(options.rendezvous_directory, "/gpumemd-group-",
                   absl::WebSafeBase64Escape(options.name));
  return NoticeBoard{
      [path](const std::string& line) { return PostFile(path, line); },
      [path]() -> absl::StatusOr<std::string> { return ReadOwnFile(path); }};
}

// The notice is a tensor in an ephemeral pool, so it goes with rank 0.
absl::StatusOr<NoticeBoard> DaemonBoard(const CommunicatorOptions& options) {
  ASSIGN_OR_RETURN(Client client, Client::Connect());
  const std::string name = "group/" + options.name;
  const auto held = std::make_shared<std::optional<Tensor>>();
  auto post = [=](const std::string& line) mutable -> absl::Status {
    held->reset();
    if (line.empty()) return absl::OkStatus();
    ASSIGN_OR_RETURN(Pool pool, client.OpenPool(name, Device::Host()));
    ASSIGN_OR_RETURN(*held, pool.GetOrCreateTensor(
                                {"notice", DType::kUInt8, {kNoticeBytes}}));
    std::strncpy(static_cast<char*>((*held)->data()), line.c_str(),
                 kNoticeBytes - 1);
    return absl::OkStatus();
  };
  auto read = [=]() mutable -> absl::StatusOr<std::string> {
    auto pool = client.OpenPool(name, Device::Host(), {.read_only = true});
    const auto notice = pool.ok() ? pool->FindTensor("notice") : pool.status();
    if (absl::IsNotFound(notice.status())) return "";
    RETURN_IF_ERROR(notice.status());
    const auto* text = static_cast<const char*>(notice->data());
    return std::string(text, std::find(text, text + notice->bytes(), '\0'));
  };
  return NoticeBoard{post, read};
}

}  // namespace

absl::StatusOr<NoticeBoard> OpenNoticeBoard(
    const CommunicatorOptions& options) {
  if (options.rendezvous_daemon) return DaemonBoard(options);
  if (!options.rendezvous_directory.empty()) return FileBoard(options);
  if (options.rendezvous_board.post && options.rendezvous_board.read) {
    return options.rendezvous_board;
  }
  return absl::InvalidArgumentError(
      "the ranks have no rendezvous; name a directory, an address or the "
      "daemon, or give every rank MASTER_ADDR (mpirun -x MASTER_ADDR=HOST)");
}

}  // namespace gpumemd
