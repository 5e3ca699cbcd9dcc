// `gpumemctl selftest`; docs/selftest.md describes the checks.
//
// The first process, the supervisor, touches neither a GPU nor the daemon, so
// nothing can hang it. It starts a crew of processes for each check, sends them
// requests, and judges their answers.

#ifndef GPUMEMD_CLIENT_BENCH_SELFTEST_SELFTEST_H_
#define GPUMEMD_CLIENT_BENCH_SELFTEST_SELFTEST_H_

#include <optional>

namespace gpumemd::selftest {

// If the command line is the supervisor's or a crew member's, acts as that and
// returns the exit code.
std::optional<int> RunIfAsked(int argc, char** argv);

}  // namespace gpumemd::selftest

#endif  // GPUMEMD_CLIENT_BENCH_SELFTEST_SELFTEST_H_
