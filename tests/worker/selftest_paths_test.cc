// What gpumemctl selftest makes of NCCL's log on two ranks.
#include <gmock/gmock.h>

#include "client/bench/selftest/path_verdict.h"
#include "client/worker/registration/path_tracker.h"

namespace gpumemd::selftest {
namespace {

using testing::HasSubstr;
using Reports = std::vector<BufferReport>;

constexpr char kUsed[] = "rank 0 - IPC register buffer 0x300000 size 4096";
constexpr char kRefused[] =
    "rank 0 failed to IPC register userbuff 0x300000 buffSize 4096";
constexpr char kSymmetric[] = "AllReduce [Symmetric]: 4096 Bytes -> Kernel K";

// An all-reduce out of place, about which NCCL logs `line`, then one in place.
Reports AfterLog(const char* line, bool window = false, int rank = 0) {
  const PathTracker::Range range = {reinterpret_cast<void*>(0xc0),
                                    reinterpret_cast<void*>(0x200000), 0x200000,
                                    window, rank};
  PathTracker tracker;
  tracker.Add(range);
  Reports reports;
  for (const char* receive : {"0x300000", "0x200000"}) {
    tracker.Feed(
        absl::StrCat("AllReduce: opCount 0 sendbuff 0x200000 recvbuff ",
                     receive, " count 1024 datatype 7 comm 0xc0 [nranks=2]"));
    if (reports.empty()) tracker.Feed(line);
    reports.push_back({.kind = window ? BufferReport::Kind::kWindow
                                      : BufferReport::Kind::kPlain});
    tracker.Describe(range, reports.back());
  }
  return reports;
}

PathVerdict BesideASoundRank(const Reports& second, bool observable = true) {
  return JudgePaths({AfterLog(kUsed), second}, /*symmetric=*/false, observable);
}

TEST(SelfTestPaths, RegisteredBuffersPassOnlyIfEveryRankUsedThem) {
  EXPECT_EQ(BesideASoundRank(AfterLog(kUsed)).result, PathVerdict::kPassed);
  EXPECT_EQ(BesideASoundRank(AfterLog("")).result, PathVerdict::kSkipped);
}

TEST(SelfTestPaths, RefusalFailsAlthoughALaterCallHidesIt) {
  const Reports refused = AfterLog(kRefused);
  ASSERT_FALSE(WasRefused(refused.back()));
  const PathVerdict verdict = BesideASoundRank(refused);
  EXPECT_EQ(verdict.result, PathVerdict::kFailed);
  EXPECT_THAT(verdict.reason, HasSubstr("rank 1: "));
  EXPECT_THAT(verdict.reason, HasSubstr("with peers"));
}

TEST(SelfTestPaths, UnknownPathOrNoRegistrationFailsWhereItCouldBeSeen) {
  for (const BufferReport& report : Reports{
           {.kind = BufferReport::Kind::kPlain, .path = BufferPath::kUnknown},
           {.kind = BufferReport::Kind::kPlain, .path = BufferPath::kUnused},
           {.path = BufferPath::kStaged}}) {
    EXPECT_EQ(BesideASoundRank({report}).result, PathVerdict::kFailed);
    EXPECT_EQ(BesideASoundRank({report}, false).result, PathVerdict::kSkipped);
  }
}

TEST(SelfTestPaths, SocketsMayRefuseARegistration) {
  const Reports refused = AfterLog(
      "rank 0 failed to NET register userbuff 0x300000 buffSize 8 GDR flag 0");
  EXPECT_EQ(BesideASoundRank(refused, false).result, PathVerdict::kSkipped);
}

TEST(SelfTestPaths, WindowsNeedAKernelOnRankZeroAndNoRefusalOnAny) {
  const auto judge = [](const char* first, const char* second) {
    return JudgePaths({AfterLog(first, true), AfterLog(second, true, 1)},
                      /*symmetric=*/true, /*observable=*/true)
        .result;
  };
  EXPECT_EQ(judge(kSymmetric, ""), PathVerdict::kPassed);
  EXPECT_EQ(judge("AllReduce: 4096 Bytes -> Algo RING proto SIMPLE", ""),
            PathVerdict::kSkipped);
  EXPECT_EQ(judge("", ""), PathVerdict::kFailed);
  EXPECT_EQ(judge(kSymmetric, kRefused), PathVerdict::kFailed);
}

}  // namespace
}  // namespace gpumemd::selftest
