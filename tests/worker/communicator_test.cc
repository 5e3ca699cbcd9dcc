#include "gpumemd/communicator.h"

#include <latch>
#include <numeric>
#include <vector>

#include "absl/time/clock.h"
#include "client/worker/collectives/collectives.h"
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
