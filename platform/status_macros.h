#ifndef GPUMEMD_PLATFORM_STATUS_MACROS_H_
#define GPUMEMD_PLATFORM_STATUS_MACROS_H_

#include <utility>

#include "absl/status/status.h"

#define RETURN_IF_ERROR(expression)                           \
  do {                                                        \
    if (absl::Status failure = (expression); !failure.ok()) { \
      return failure;                                         \
    }                                                         \
  } while (false)

#define GPUMEMD_JOIN_TOKENS(a, b) a##b
#define GPUMEMD_JOIN(a, b) GPUMEMD_JOIN_TOKENS(a, b)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define GPUMEMD_ASSIGN_OR_RETURN(result, target, expression) \
  auto result = (expression);                                \
  if (!result.ok()) return std::move(result).status();       \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)

#define ASSIGN_OR_RETURN(target, expression) \
  GPUMEMD_ASSIGN_OR_RETURN(GPUMEMD_JOIN(result_, __LINE__), target, expression)

#endif  // GPUMEMD_PLATFORM_STATUS_MACROS_H_
