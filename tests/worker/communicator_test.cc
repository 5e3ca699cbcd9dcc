#include "gpumemd/communicator.h"

#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <latch>
#include <memory>
#include <numeric>
#include <string>
#include <thread>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "client/worker/collectives/background_call.h"
#include "client/worker/collectives/collectives.h"
#include "client/worker/collectives/deliveries.h"
#include "client/worker/collectives/poison.h"
#include "client/worker/collectives/receipts.h"
#include "client/worker/collectives/side_channel.h"
#include "tests/worker/ranks_in_threads.h"

namespace gpumemd {
namespace {

using ::testing::ElementsAre;

TEST(GlooTest, SumsEveryTypeOverThreeRanks) {
  OnRanks(3, [&](Communicator& group) {
    const auto sum = [&group]<typename T>(DType dtype, std::vector<T> values) {
      Must(group.AllReduce(values.data(), values.size(), dtype));
      return values;
    };
    const int rank = group.rank();
    std::vector<float> ramp(100003);
    std::iota(ramp.begin(), ramp.end(), rank);
    ramp = sum(DType::kFloat32, ramp);
    for (size_t i = 0; i < ramp.size(); i += 97) EXPECT_EQ(ramp[i], 3 * i + 3);
    EXPECT_THAT(sum(DType::kFloat64, std::vector{rank + 0x1p-40}),
                ElementsAre(3 + 3 * 0x1p-40));
    EXPECT_THAT(sum(DType::kInt32, std::vector{-rank}), ElementsAre(-3));
    EXPECT_THAT(sum(DType::kInt64, std::vector{int64_t{rank} << 40}),
                ElementsAre(int64_t{3} << 40));
    // 1 + 1 + 1 in each 16-bit format.
    EXPECT_THAT(sum(DType::kFloat16, std::vector<uint16_t>{0x3c00}),
                ElementsAre(0x4200));
    EXPECT_THAT(sum(DType::kBFloat16, std::vector<uint16_t>{0x3f80}),
                ElementsAre(0x4040));
  });
}

TEST(GlooTest, APeerThatLeavesBreaksTheGroupWithAnError) {
  std::latch formed(2);
  OnRanks(2, [&](Communicator& group) {
    formed.arrive_and_wait();
    if (group.rank() == 1) return;
    float value = 1;
    for (int call = 0; call < 2; ++call) {
      EXPECT_TRUE(Fails(group.AllReduce(&value, 1, DType::kFloat32),
                        absl::StatusCode::kUnavailable, "a peer has died"));
    }
  });
}

TEST(GlooTest, TellsAFarewellFromAnAlarmAndFromALostPeer) {
  for (const Tidings sent : {Tidings::kNone, Tidings::kAlarm, Tidings::kLost}) {
    std::latch listened(2);
    OnRanks(2, [&](Communicator& group) {
      Collectives& host = group.collectives();
      EXPECT_EQ(host.Listen(), Tidings::kNone);
      listened.arrive_and_wait();
      if (group.rank() == 1) {
        if (sent == Tidings::kAlarm) host.RaiseAlarm();
        return sent == Tidings::kLost ? group.Abort() : group.Close();
      }
      const absl::Time deadline = absl::Now() + absl::Seconds(60);
      // A farewell is no news, even once the peer's connection has closed.
      if (sent == Tidings::kNone) absl::SleepFor(absl::Milliseconds(700));
      while (host.Listen() < sent && absl::Now() < deadline) {
        absl::SleepFor(absl::Milliseconds(1));
      }
      EXPECT_EQ(host.Listen(), sent);
    });
  }
}

// Asks until `done`, and returns whether that came.
template <typename Condition>
bool Await(Condition done, absl::Duration limit = absl::Seconds(60)) {
  for (const absl::Time deadline = absl::Now() + limit; !done();) {
    if (absl::Now() > deadline) return false;
    absl::SleepFor(absl::Milliseconds(1));
  }
  return true;
}

TEST(ReceiptsTest, ASenderWaitsForItsLateReceiverAndForNobodyElse) {
  const Collective sum = {.kind = Collective::Kind::kAllReduce};
  const Collective send = {.kind = Collective::Kind::kSendReceive, .to = 1};
  const Collective receive = {.kind = Collective::Kind::kSendReceive,
                              .from = 0};
  std::atomic<bool> is_late = true;
  std::atomic<bool> has_left = false;
  OnRanks(3, [&](Communicator& group) {
    Receipts& receipts = *group.collectives().receipts();
    Deliveries calls(3);
    calls.Started(sum, false);
    calls.Finished(sum);
    if (group.rank() == 0) {
      calls.Started(send, false);
      calls.Finished(send);
      const auto collect = [&] { return receipts.Collect(calls.sent()); };
      EXPECT_FALSE(Await(collect, absl::Milliseconds(200)));
      is_late = false;
      EXPECT_TRUE(Await(collect));
      has_left = true;
      return;
    }
    const auto answer_until = [&](std::atomic<bool>& flag, bool value) {
      EXPECT_TRUE(Await([&] {
        receipts.Give(calls.received());
        return flag == value;
      }));
    };
    answer_until(is_late, false);
    if (group.rank() == 1) calls.Finished(receive);
    answer_until(has_left, true);
  });
}

TEST(ReceiptsTest, AGraphsSendsAreAnsweredOnlyByThePeersClosing) {
  std::atomic<bool> has_waited = false;
  OnRanks(2, [&](Communicator& group) {
    Receipts& receipts = *group.collectives().receipts();
    Deliveries calls(2);
    const auto collect = [&] { return receipts.Collect(calls.sent()); };
    calls.Started({.kind = Collective::Kind::kAllReduce}, true);
    EXPECT_THAT(calls.sent(), ElementsAre(0, 0));
    calls.Started({.kind = Collective::Kind::kBroadcast}, true);
    calls.Started({.kind = Collective::Kind::kAllReduce}, false);
    calls.Finished({.kind = Collective::Kind::kAllReduce});
    if (group.rank() == 0) {
      EXPECT_FALSE(Await(collect, absl::Milliseconds(200)));
      has_waited = true;
    }
    EXPECT_TRUE(Await([&] {
      receipts.Give(calls.received());
      return has_waited.load();
    }));
    EXPECT_TRUE(Await(collect));
  });
}

TEST(BackgroundCallDeathTest, ExitFinishesACallThatCanEnd) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto leave = [] {
    CallInBackground([] {
      absl::SleepFor(absl::Milliseconds(100));
      std::fputs("it has ended", stderr);
    });
    CallInBackground([] { absl::SleepFor(absl::InfiniteDuration()); });
    std::exit(0);
  };
  EXPECT_EXIT(leave(), testing::ExitedWithCode(0), "it has ended");
}

// Stands for a framework's process group, which only its own thread may call.
class ForeignGroup final : public ExternalGroup {
 public:
  static Communicator Over(const Communicator& inner) {
    return Must(Communicator::Wrap(Device::Host(),
                                   std::make_unique<ForeignGroup>(inner)));
  }

  explicit ForeignGroup(Communicator inner) : inner_(std::move(inner)) {}

  int rank() const override { return inner_.rank(); }
  int size() const override { return inner_.size(); }
  std::string Name() const override { return "foreign"; }
  absl::Status Run(const Collective& call, Device, Stream stream) override {
    EXPECT_EQ(std::this_thread::get_id(), owner_);
    return inner_.collectives().Run(call, stream);
  }
  absl::StatusOr<std::unique_ptr<ExternalGroup>> Split(
      std::span<const int32_t>) override {
    return absl::UnimplementedError("this group cannot be split");
  }
  void* NcclComm(Device) override { return nullptr; }

 private:
  const Communicator inner_;
  const std::thread::id owner_ = std::this_thread::get_id();
};

// Sets a variable of the environment until the result is destroyed.
auto SetVariable(const char* name, const char* value) {
  setenv(name, value, /*replace=*/1);
  return absl::Cleanup([name] { unsetenv(name); });
}

bool FailsForAPeer(const Communicator& side) {
  return Fails(side.AllGatherBytes("x"), absl::StatusCode::kUnavailable,
               "a peer has died");
}

TEST(SideChannelTest, RunsBesideItsGroupAndOutlivesIt) {
  for (const auto& [size, foreign] :
       {std::pair(1, true), std::pair(3, true), std::pair(3, false)}) {
    OnRanks(size, [foreign = foreign](Communicator& native) {
      Communicator group = foreign ? ForeignGroup::Over(native) : native;
      const Communicator side = Must(ConnectSideChannel(group));
      const auto gather = [&side](int round) {
        const auto word = [round](int rank) {
          return std::string(rank, '.') + std::to_string(round);
        };
        const auto all = Must(side.AllGatherBytes(word(side.rank())));
        ASSERT_EQ(all.size(), side.size());
        for (int i = 0; i < side.size(); ++i) EXPECT_EQ(all[i], word(i));
      };
      EXPECT_EQ(side.rank(), group.rank());
      EXPECT_EQ(side.size(), group.size());
      auto background = std::async(std::launch::async, [&] {
        for (int round = 0; round < 50; ++round) gather(round);
      });
      for (int round = 0; round < 50; ++round) {
        int32_t sum = round;
        Must(group.AllReduce(&sum, 1, DType::kInt32));
        EXPECT_EQ(sum, round * group.size());
      }
      background.get();
      native.Close();
      gather(50);
    });
  }
}

TEST(SideChannelTest, ACallThatAllMadeSucceedsThoughPeersCloseAtOnce) {
  OnRanks(3, [](Communicator& group) {
    for (int round = 0; round < 20; ++round) {
      Communicator side = Must(ConnectSideChannel(group));
      const std::string bytes(round % 2 == 0 ? 8 : 1 << 20, 'x');
      EXPECT_TRUE(Must(side.AllGatherBytes(bytes)) == std::vector(3, bytes));
      side.Close();
    }
  });
}

TEST(SideChannelTest, APeerThatHasLeftFailsTheNextCallThoughOthersAreLate) {
  for (const bool orderly : {false, true}) {
    std::latch failed(1);
    OnRanks(4, [&](Communicator& group) {
      Communicator side = Must(ConnectSideChannel(group));
      if (group.rank() == 2) return orderly ? side.Close() : side.Abort();
      // Rank 0's neighbours make no call before its own has failed.
      if (group.rank() != 0) return failed.wait();
      absl::SleepFor(absl::Milliseconds(700));
      EXPECT_TRUE(FailsForAPeer(side));
      failed.count_down();
    });
  }
}

TEST(SideChannelTest, AbortEndsAWaitingCallAndPoisonsNothing) {
  uint32_t word = 0;
  const PoisonTarget exposed = ExposeToPoison(Device::Host(), &word);
  OnRanks(2, [](Communicator& group) {
    Communicator side = Must(ConnectSideChannel(group));
    if (group.rank() == 0) {
      auto call = std::async(std::launch::async,
                             [&] { return side.AllGatherBytes("x"); });
      EXPECT_EQ(call.wait_for(std::chrono::milliseconds(200)),
                std::future_status::timeout);
      side.Abort();
      EXPECT_TRUE(Fails(call.get(), absl::StatusCode::kFailedPrecondition,
                        "has been closed"));
    }
    Must(group.Barrier());
    if (group.rank() == 1) {
      EXPECT_TRUE(FailsForAPeer(side));
    }
  });
  EXPECT_EQ(word, 0);
}

TEST(SideChannelTest, APeerIsSeenToLeaveThoughItsForkedChildLivesOn) {
  pid_t child = -1;
  OnRanks(2, [&](Communicator& group) {
    Communicator side = Must(ConnectSideChannel(group));
    if (group.rank() == 0) {
      EXPECT_TRUE(FailsForAPeer(side));
      return;
    }
    child = fork();
    if (child == 0) {
      sleep(120);
      _exit(0);
    }
    side.Abort();
  });
  ASSERT_GT(child, 0);
  ASSERT_EQ(waitpid(child, nullptr, WNOHANG), 0);
  kill(child, SIGKILL);
  waitpid(child, nullptr, 0);
}

TEST(SideChannelTest, ListensOnTheInterfaceThatIsNamed) {
  const auto named = SetVariable("GLOO_SOCKET_IFNAME", "lo,second");
  OnRanks(2, [](Communicator& group) {
    const Communicator side =
        Must(ConnectSideChannel(ForeignGroup::Over(group)));
    EXPECT_THAT(Must(side.AllGatherBytes("x")), ElementsAre("x", "x"));
  });
  const auto mistyped = SetVariable("GLOO_SOCKET_IFNAME", "nonesuch0");
  OnRanks(2, [](Communicator& group) {
    EXPECT_TRUE(Fails(ConnectSideChannel(ForeignGroup::Over(group)),
                      absl::StatusCode::kUnavailable,
                      "no network interface 'nonesuch0'"));
    // A native group knows better than the setting.
    Must(ConnectSideChannel(group));
  });
}

// Two ranks, each a thread in a network namespace of its own, joined by a cable
// on which rank 0 has 10.0.0.1.
class SideChannelOnTwoNodesTest : public ::testing::Test {
 protected:
  void SetUp() override {
    const bool possible =
        std::async(std::launch::async, [] {
          return unshare(CLONE_NEWNET) == 0 &&
                 Shell("ip link add one type veth peer name other");
        }).get();
    if (!possible) GTEST_SKIP() << "needs network namespaces, veth and ip";
  }

  static void OnNodes(const std::function<void(const Communicator&)>& body) {
    std::array<pid_t, 2> threads = {};
    OnRanks(2, [&](Communicator& native) {
      const int rank = native.rank();
      ASSERT_EQ(unshare(CLONE_NEWNET), 0);
      threads[rank] = gettid();
      Must(native.Barrier());
      ASSERT_TRUE(rank == 1 ||
                  Shell(absl::StrFormat(
                      "ip link add wire type veth peer name wire netns %d",
                      threads[1])));
      Must(native.Barrier());
      ASSERT_TRUE(Shell(absl::StrFormat(
          "ip link set lo up && ip address add 10.0.0.%d/24 dev wire && "
          "ip link set wire up",
          rank + 1)));
      Must(native.Barrier());
      body(ForeignGroup::Over(native));
    });
  }

 private:
  static bool Shell(const std::string& command) {
    return std::system(command.c_str()) == 0;
  }
};

TEST_F(SideChannelOnTwoNodesTest, FindsTheNetworkOfTheMaster) {
  const auto master = SetVariable("MASTER_ADDR", "10.0.0.1");
  OnNodes([](const Communicator& group) {
    const Communicator side = Must(ConnectSideChannel(group));
    EXPECT_THAT(Must(side.AllGatherBytes(std::to_string(side.rank()))),
                ElementsAre("0", "1"));
  });
}

TEST_F(SideChannelOnTwoNodesTest, FailsOnBothIfTheyCannotReachEachOther) {
  const auto named = SetVariable("GLOO_SOCKET_IFNAME", "lo");
  OnNodes([](const Communicator& group) {
    EXPECT_TRUE(Fails(ConnectSideChannel(group), absl::StatusCode::kUnavailable,
                      "set GLOO_SOCKET_IFNAME"));
    Must(group.AllGatherBytes("still usable"));
  });
}

class CommunicatorTest : public DeviceTest {};
ON_HOST_AND_GPU(CommunicatorTest);

TEST_P(CommunicatorTest, WorksAloneWithItsLibraryOrWithout) {
  Communicator joined = Must(Communicator::Create(device(), {}));
  EXPECT_THAT(joined.backend(),
              ::testing::StartsWith(device().is_host() ? "Gloo" : "NCCL 2."));
  for (Communicator group : {joined, Must(Communicator::Alone(device()))}) {
    float* data = Place<float>({1, 2, 0, 0});
    Must(group.AllReduce(data, data + 2, 2, DType::kFloat32, ReduceOp::kMean));
    Must(group.Barrier());
    EXPECT_THAT(Read<float>(data, 4), ElementsAre(1, 2, 1, 2));
    EXPECT_TRUE(Fails(group.AllGather(data, data + 1, 2, DType::kFloat32),
                      absl::StatusCode::kInvalidArgument, "overlap"));
    EXPECT_TRUE(Fails(group.AllReduce(data, UINT64_MAX, DType::kFloat32),
                      absl::StatusCode::kInvalidArgument, "cannot fit"));
    group.Close();
    EXPECT_TRUE(Fails(group.Barrier(), absl::StatusCode::kFailedPrecondition,
                      "has been closed"));
  }
}

TEST_P(CommunicatorTest, GivesUpOnAPeerThatNeverComes) {
  WithRendezvous(2, [](CommunicatorOptions options) {
    options.rank = 1;
    options.timeout = absl::Milliseconds(100);
    EXPECT_TRUE(Fails(Communicator::Create(device(), options),
                      absl::StatusCode::kUnavailable, "could not meet"));
    options.rank = 2;
    EXPECT_TRUE(Fails(Communicator::Create(device(), options),
                      absl::StatusCode::kInvalidArgument, "no rank 2"));
  });
}

}  // namespace
}  // namespace gpumemd
