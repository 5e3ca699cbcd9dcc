// Reading NCCL's log. The lines have the formats of NCCL 2.28.9 and 2.32.3.
#include <dlfcn.h>
#include <gmock/gmock.h>

#include <cstdio>
#include <cstdlib>
#include <map>

#include "absl/strings/str_format.h"
#include "client/worker/registration/log_tap.h"
#include "client/worker/registration/path_tracker.h"
#include "platform/files.h"
#include "platform/nccl_library.h"

namespace gpumemd {
namespace {

using testing::HasSubstr;

class PathTest : public testing::Test {
 protected:
  void Track(bool window, int rank = 0) {
    tracker_ = {};
    range_ = {reinterpret_cast<void*>(0xc0), reinterpret_cast<void*>(0x200000),
              0x200000, window, rank};
    tracker_.Add(range_);
  }
  // Of 1,024 floats on two ranks.
  void Call(const char* name, int send, int receive, int comm = 0xc0) {
    Feed(absl::StrFormat(
        "%s: opCount 0 sendbuff %#x recvbuff %#x count 1024 datatype 7 op 0 "
        "root 0 comm %#x [nranks=2] stream (nil)",
        name, send, receive, comm));
  }
  void Feed(const std::string& message) { tracker_.Feed(message); }
  BufferReport Report() const { return Report(range_); }
  BufferReport Report(const PathTracker::Range& range) const {
    BufferReport report;
    tracker_.Describe(range, report);
    return report;
  }

  PathTracker tracker_;
  PathTracker::Range range_;
};

constexpr char kSymmetric[] =
    "AllReduce [Symmetric]: 4096 Bytes -> Kernel AllReduce_AGxLL_R nchannels 1 "
    "nthreads 512 nWorks 1";
constexpr char kRing[] =
    "AllReduce: 4096 Bytes -> Algo RING proto LL channel{Lo..Hi}={0..0}";

TEST_F(PathTest, ClaimsNothingForOtherBuffersOrCommunicators) {
  Track(true);
  Feed("register comm 0xc0 buffer 0x200000 size 2097152");
  Call("AllReduce", 0x400000, 0x400000);
  Feed(kSymmetric);
  Call("AllReduce", 0x200000, 0x200000, 0xd0);
  Feed("rank 0 - IPC reuse buffer 0x200000 size 4096 (baseAddr 0x200000)");
  Feed(kSymmetric);
  EXPECT_EQ(Report().path, BufferPath::kUnused);
}

TEST_F(PathTest, KnowsEachLineOfSuccessAndOfFailure) {
  const std::map<std::string, BufferPath> lines = {
      {"- IPC register buffer 0x300000 size 8 (baseAddr", BufferPath::kPeer},
      {"- IPC reuse buffer 0x300000 size 8 (baseAddr", BufferPath::kPeer},
      {"- IPC registering buffer 0x300000 size 8", BufferPath::kStaged},
      {"failed to IPC register userbuff 0x300000 buffSize",
       BufferPath::kStaged},
      {"- NET register userbuff 0x300000 (handle", BufferPath::kNetwork},
      {"- NET reuse buffer 0x300000 size", BufferPath::kNetwork},
      {"- COLLNET reuse register userbuff 0x300000 (", BufferPath::kNetwork},
      {"- COLLNET failed to register userbuff 0x300000,", BufferPath::kStaged},
      {"failed to NET register userbuff 0x300000 buffSize",
       BufferPath::kStaged},
      {"successfully registered NVLS sendbuff 0x200000, recvbuff (nil), send",
       BufferPath::kNvls},
      {"reuse registered NVLS sendbuff (nil), recvbuff 0x300000, send",
       BufferPath::kNvls},
      {"failed to NVLS register sendbuff 0x200000 sendbuffSize 8 recvbuff "
       "0x300000 recvbuffSize 8",
       BufferPath::kStaged},
      {"NVLS UB registered sendbuff 0x200000 size 8 -> 0x1, recvbuff 0x300000 ",
       BufferPath::kNvls},
      {"NVLS UB fell back for sendbuff 0x200000 size 8 -> (nil), recvbuff "
       "0x300000 ",
       BufferPath::kStaged}};
  for (const auto& [line, path] : lines) {
    SCOPED_TRACE(line);
    Track(false, 1);
    Call("AllReduce", 0x200000, 0x300000);
    Feed("rank 1 " + line);
    EXPECT_EQ(Report().path, path);
    EXPECT_EQ(Report().calls, 1);
    EXPECT_EQ(Report().reason.find("could not register") != std::string::npos,
              line.find("fail") != std::string::npos ||
                  line.find("fell") != std::string::npos);
  }
}

TEST_F(PathTest, CreditsOnlyTheBufferThatTheLineNames) {
  Track(false);
  PathTracker::Range receiving = range_;
  receiving.data = reinterpret_cast<void*>(0x400000);
  tracker_.Add(receiving);
  for (const int receive : {0x800000, 0x400000}) {
    Call("AllGather", 0x200000, receive);
    Feed(absl::StrFormat("rank 0 - IPC register buffer %#x size 8", receive));
  }
  EXPECT_EQ(Report(receiving).path, BufferPath::kPeer);
  EXPECT_EQ(Report().path, BufferPath::kStaged);
  EXPECT_THAT(Report().reason, HasSubstr("other buffer"));
  Call("AllReduce", 0x200000, 0x400000);
  Feed("rank 0 reuse registered NVLS sendbuff 0x200000, recvbuff 0x400000, ");
  EXPECT_EQ(Report().path, BufferPath::kNvls);
  EXPECT_EQ(Report(receiving).path, BufferPath::kNvls);
}

TEST_F(PathTest, RangeAddedTwiceKeepsItsHistoryUntilBothAreRemoved) {
  Track(false);
  Call("AllReduce", 0x200000, 0x200000);
  tracker_.Add(range_);
  tracker_.Remove(range_);
  EXPECT_EQ(Report().calls, 1);
  tracker_.Remove(range_);
  EXPECT_EQ(Report().path, BufferPath::kUnused);
}

TEST_F(PathTest, GivesTheBestPathAndExplainsTheWorst) {
  Track(false);
  Call("AllReduce", 0x200000, 0x200000);
  Feed(kRing);
  for (int i = 0; i < 3; ++i) {
    Call("AllGather", 0x200000, 0x300000);
    Feed("rank 0 - IPC reuse buffer 0x300000 size 8192 (baseAddr 0x200000)");
  }
  EXPECT_EQ(Report().path, BufferPath::kPeer);
  EXPECT_EQ(Report().calls, 4);
  EXPECT_EQ(Report().calls_on_path, 3);
  EXPECT_THAT(Report().reason,
              HasSubstr("AllReduce of 4 KiB by RING: NCCL chose the LL"));
}

TEST_F(PathTest, WindowIsSymmetricOnlyWhereTheKernelWasSeen) {
  Track(true);
  Call("AllReduce", 0x200000, 0x200000);
  EXPECT_EQ(Report().path, BufferPath::kUnknown);
  Feed(kRing);
  EXPECT_EQ(Report().path, BufferPath::kStaged);
  Track(true);
  Call("AllReduce", 0x200000, 0x200000);
  Call("AllReduce", 0x300000, 0x300000);
  Feed("AllReduce [Symmetric]: 8192 Bytes -> Kernel K nchannels 1 nWorks 2");
  EXPECT_EQ(Report().path, BufferPath::kSymmetric);
  EXPECT_EQ(Report().calls_on_path, 2);
  EXPECT_EQ(Report().reason, "");
  Track(true, 1);
  Call("AllReduce", 0x200000, 0x200000);
  Feed(kSymmetric);
  EXPECT_EQ(Report().path, BufferPath::kUnknown);
  EXPECT_THAT(Report().reason, HasSubstr("rank 0 only"));
}

LogWishes WishesOf(const char* level, const char* subsystems) {
  setenv("NCCL_DEBUG", level, 1);
  setenv("NCCL_DEBUG_SUBSYS", subsystems, 1);
  LogWishes wishes = LogWishes::FromEnvironment();
  unsetenv("NCCL_DEBUG");
  unsetenv("NCCL_DEBUG_SUBSYS");
  return wishes;
}

TEST(LogWishesTest, UserGetsTheLinesAskedForAndNoOthers) {
  const auto passed = [](const char* level, const char* subsystems) {
    LogWishes wishes = WishesOf(level, subsystems);
    std::string kinds;
    for (const std::string line :
         {"w:1:1 [0] init.cc:1 NCCL WARN it failed",
          "i:1:1 [0] NCCL INFO comm 0xc0 - Init COMPLETE",
          "c:1:1 [0] NCCL INFO AllReduce: opCount 0 sendbuff 0x1",
          "r:1:1 [0] NCCL INFO rank 0 - IPC reuse buffer 0x1"}) {
      if (wishes.Wants(line)) kinds += line[0];
    }
    return kinds + " " + wishes.subsystems();
  };
  EXPECT_EQ(passed("", ""), " BOOTSTRAP,COLL,ENV,INIT,NVLS,REG,TUNING");
  EXPECT_EQ(passed("warn", "ALL"), "w ALL,COLL,NVLS,REG,TUNING");
  EXPECT_EQ(passed("INFO", "init,reg"), "wir COLL,INIT,NVLS,REG,TUNING");
  EXPECT_EQ(passed("INFO", "ALL"), "wicr ALL,COLL,NVLS,REG,TUNING");
  EXPECT_EQ(passed("INFO", "^COLL,NET"), "wir ^NET");
  EXPECT_EQ(passed("INFO", "^REG"), "wic ALL");
}

// Has the real NCCL warn before and after its log is taken over, and ends.
void WarnThroughTheTap() {
  setenv("NCCL_DEBUG", "WARN", 1);
  setenv("NCCL_DEBUG_FILE", (testing::TempDir() + "nccl-%p.log").c_str(), 1);
  const auto warn = [](const char* call) {
    int result = 0;
    reinterpret_cast<int (*)(void*, int*)>(dlsym(*NcclLibrary(), call))(
        nullptr, &result);
  };
  warn("ncclCommCount");
  LogTap& tap = LogTap::Get();
  warn("ncclCommUserRank");
  tap.Add({});
  BufferReport report;
  tap.Describe({}, report);
  const std::string path =
      absl::StrFormat("%snccl-%d.log", testing::TempDir(), getpid());
  const std::string log = ReadFile(path).value_or("");
  std::remove(path.c_str());
  absl::FPrintF(stderr, "%s\n%s, %s, %s", log, report.reason,
                Environment("NCCL_DEBUG"),
                log.find("NCCL INFO") == std::string::npos ? "quiet" : "noisy");
  std::exit(0);
}

TEST(LogTapDeathTest, UsersFileKeepsItsWarningsAndTheEnvironmentItsValues) {
  if (!NcclLibrary().ok()) GTEST_SKIP() << NcclLibrary().status();
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(
      WarnThroughTheTap(), testing::ExitedWithCode(0),
      "WARN CommCount.*WARN CommUserRank.*no collective.*, WARN, quiet");
}

}  // namespace
}  // namespace gpumemd
