#ifndef GPUMEMD_PLATFORM_ERRORS_H_
#define GPUMEMD_PLATFORM_ERRORS_H_

#include <map>
#include <string>
#include <string_view>

#include "absl/status/status.h"

namespace gpumemd {

// The part of an error that programs read: a stable UPPER_SNAKE reason, and
// the variables of the message.
struct ErrorDetail {
  std::string reason;
  std::map<std::string, std::string> variables;
};

absl::Status WithDetail(absl::Status status, const ErrorDetail& detail);
// Without WithDetail, the reason is the name of the status's code.
ErrorDetail DetailOf(const absl::Status& status);

// "Cannot `action`: " and the text of errno, under the matching code.
absl::Status ErrnoError(std::string_view action);

// The same error with `context` and a colon before its message.
absl::Status WithContext(const absl::Status& status, std::string_view context);

inline std::string MessageOf(const absl::Status& status) {
  return std::string(status.message());
}

}  // namespace gpumemd

#endif  // GPUMEMD_PLATFORM_ERRORS_H_
