#ifndef GPUMEMD_TESTS_SUPPORT_CHECKS_H_
#define GPUMEMD_TESTS_SUPPORT_CHECKS_H_

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "platform/local_device.h"
#include "platform/status_macros.h"

namespace gpumemd {

inline absl::Status StatusIn(const absl::Status& status) { return status; }
template <typename T>
absl::Status StatusIn(const absl::StatusOr<T>& result) {
  return result.status();
}

// For a Status or a StatusOr.
template <typename Result>
testing::AssertionResult IsOk(const Result& result) {
  if (StatusIn(result).ok()) return testing::AssertionSuccess();
  return testing::AssertionFailure() << StatusIn(result).ToString();
}

// That it failed with `code`, and says `words`.
template <typename Result>
testing::AssertionResult Fails(const Result& result, absl::StatusCode code,
                               const std::string& words) {
  const absl::Status status = StatusIn(result);
  if (status.code() == code &&
      status.message().find(words) != absl::string_view::npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << status.ToString();
}

}  // namespace gpumemd

#define ASSERT_OK(expression) ASSERT_TRUE(::gpumemd::IsOk(expression))
#define EXPECT_OK(expression) EXPECT_TRUE(::gpumemd::IsOk(expression))

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define GPUMEMD_ASSERT_OK_AND_ASSIGN(result, target, expression) \
  auto result = (expression);                                    \
  ASSERT_OK(result);                                             \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)

#define ASSERT_OK_AND_ASSIGN(target, expression)                        \
  GPUMEMD_ASSERT_OK_AND_ASSIGN(GPUMEMD_JOIN(result_, __LINE__), target, \
                               expression)

// Skips the test, with the reason, where this process sees no GPU.
#define SKIP_WITHOUT_GPU()                         \
  if (const auto& gpus = ::gpumemd::VisibleGpus(); \
      !gpus.ok() || gpus->empty())                 \
  GTEST_SKIP() << "needs a GPU: "                  \
               << (gpus.ok() ? "none is visible" : gpus.status().message())

#endif  // GPUMEMD_TESTS_SUPPORT_CHECKS_H_
