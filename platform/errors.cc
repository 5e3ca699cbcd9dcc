#include "platform/errors.h"

#include <cerrno>
#include <system_error>

#include "absl/strings/cord.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"

namespace gpumemd {
namespace {

constexpr char kReasonKey[] = "gpumemd/reason";
constexpr char kVariablePrefix[] = "gpumemd/variable/";

}  // namespace

absl::Status WithDetail(absl::Status status, const ErrorDetail& detail) {
  status.SetPayload(kReasonKey, absl::Cord(detail.reason));
  for (const auto& [name, value] : detail.variables) {
    status.SetPayload(kVariablePrefix + name, absl::Cord(value));
  }
  return status;
}

ErrorDetail DetailOf(const absl::Status& status) {
  ErrorDetail detail{.reason = absl::StatusCodeToString(status.code())};
  status.ForEachPayload([&](absl::string_view key, const absl::Cord& value) {
    if (key == kReasonKey) {
      detail.reason = std::string(value);
    } else if (absl::ConsumePrefix(&key, kVariablePrefix)) {
      detail.variables[std::string(key)] = std::string(value);
    }
  });
  return detail;
}

absl::Status ErrnoError(std::string_view action) {
  const int error = errno;
  return absl::Status(
      error == 0 ? absl::StatusCode::kUnknown : absl::ErrnoToStatusCode(error),
      absl::StrFormat("cannot %s: %s%s", action,
                      std::generic_category().message(error),
                      error == EMFILE ? "; raise `ulimit -n`" : ""));
}

absl::Status WithContext(const absl::Status& status, std::string_view context) {
  if (status.ok()) return status;
  return WithDetail(
      absl::Status(status.code(),
                   absl::StrFormat("%s: %s", context, status.message())),
      DetailOf(status));
}

}  // namespace gpumemd
