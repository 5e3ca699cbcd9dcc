#include "client/bench/selftest/data.h"

#include <utility>

#include "absl/strings/str_format.h"
#include "platform/status_macros.h"

namespace gpumemd::selftest {

TensorSpec WordsSpec(std::string name, uint64_t bytes) {
  return {std::move(name),
          DType::kInt32,
          {static_cast<int64_t>(bytes / sizeof(int32_t))}};
}

bench::Buffer WordsOf(const Tensor& tensor) {
  return {tensor.device(), DType::kInt32, static_cast<char*>(tensor.data()),
          tensor.bytes() / sizeof(int32_t)};
}

bench::Pattern Noise(int seed) {
  return [seed](uint64_t i) {
    // An odd factor gives each number another word, and 0 only to 0.
    constexpr uint32_t kScatter = 0x9E3779B1;
    const uint64_t number = seed * bench::kPeriod + i % bench::kPeriod + 1;
    return static_cast<int>(number * kScatter);
  };
}

absl::Status Expect(const Tensor& tensor, const bench::Pattern& pattern,
                    const std::string& what) {
  const bench::Buffer words = WordsOf(tensor);
  ASSIGN_OR_RETURN(const uint64_t wrong, words.CountWrong(pattern));
  if (wrong == 0) return absl::OkStatus();
  return absl::DataLossError(absl::StrFormat(
      "%d of %d elements are wrong in %s", wrong, words.count, what));
}

}  // namespace gpumemd::selftest
