#include "gpumemd/communicator.h"

#include <latch>
#include <numeric>
#include <vector>

#include "tests/worker/ranks_in_threads.h"

namespace gpumemd {
namespace {

using ::testing::ElementsAre;

TEST(GlooTest, SumsEveryTypeOverThreeRanks) {
  std::latch done(3);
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
    done.arrive_and_wait();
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

class CommunicatorTest : public DeviceTest {};
ON_HOST_AND_GPU(CommunicatorTest);

TEST_P(CommunicatorTest, RegistersAdoptedMemoryAndWorksAlone) {
  Communicator group = Must(Communicator::Create(device(), {}));
  EXPECT_THAT(group.backend(),
              ::testing::StartsWith(device().is_host() ? "Gloo" : "NCCL 2."));
  Pool pool = Must(client().OpenPool("own", device(), {.adopt = true}));
  const Tensor tensor =
      Must(pool.GetOrCreateTensor({"x", DType::kFloat32, {2}}));
  Must(group.Register(tensor));
  Must(group.Register(tensor));
  Write<float>(tensor.data(), {1, 2});
  Must(group.AllReduce(tensor.data(), 2, DType::kFloat32));
  Must(group.Synchronize());
  EXPECT_THAT(Read<float>(tensor.data(), 2), ElementsAre(1, 2));
  EXPECT_TRUE(Fails(group.AllReduce(tensor.data(), 2, DType::kBool),
                    absl::StatusCode::kInvalidArgument, "cannot sum bool"));
}

TEST_P(CommunicatorTest, WorksOnARegisteredTensorAfterItsPoolHasSlept) {
  Pool pool = Must(client().OpenPool("own", device(), {.adopt = true}));
  const Tensor tensor =
      Must(pool.GetOrCreateTensor({"x", DType::kFloat32, {2}}));
  Write<float>(tensor.data(), {1, 2});
  {
    Communicator group = Must(Communicator::Create(device(), {}));
    Must(group.Register(tensor));
    Must(pool.Sleep());
    Must(pool.Wake());
    EXPECT_EQ(tensor.imported(), device().is_host());
    Must(group.AllReduce(tensor.data(), 2, DType::kFloat32));
    Must(group.Synchronize());
    Must(pool.Sleep());
  }
  Must(pool.Wake());
  EXPECT_THAT(Read<float>(tensor.data(), 2), ElementsAre(1, 2));
}

TEST_P(CommunicatorTest, RefusesToRegisterImportedMemoryOnlyOnAGpu) {
  Communicator group = Must(Communicator::Create(device(), {}));
  Pool pool = Must(client().OpenPool("granted", device()));
  const absl::Status status =
      group.Register(Must(pool.GetOrCreateTensor({"x", DType::kFloat32, {2}})));
  EXPECT_EQ(status.code(), device().is_host()
                               ? absl::StatusCode::kOk
                               : absl::StatusCode::kFailedPrecondition);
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
