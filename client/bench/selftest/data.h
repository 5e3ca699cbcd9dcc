#ifndef GPUMEMD_CLIENT_BENCH_SELFTEST_DATA_H_
#define GPUMEMD_CLIENT_BENCH_SELFTEST_DATA_H_

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "client/bench/buffer.h"
#include "gpumemd/tensor.h"

namespace gpumemd::selftest {

// A tensor of 32-bit words, with about this many bytes.
TensorSpec WordsSpec(std::string name, uint64_t bytes);

// Any tensor's bits, as 32-bit words.
bench::Buffer WordsOf(const Tensor& tensor);

// Words that use all their bits, and differ for each `seed`.
bench::Pattern Noise(int seed);

// DATA_LOSS unless the tensor's words are `pattern`. `what` names the tensor in
// that error.
absl::Status Expect(const Tensor& tensor, const bench::Pattern& pattern,
                    const std::string& what);

}  // namespace gpumemd::selftest

#endif  // GPUMEMD_CLIENT_BENCH_SELFTEST_DATA_H_
