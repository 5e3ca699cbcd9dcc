#include "gpumemd/distributed_fused_adam.h"

#include <random>
#include <vector>

#include "client/worker/zero/layout.h"
#include "tests/worker/device_test.h"
#include "tests/worker/ranks_in_threads.h"

namespace gpumemd {
namespace {

using ::testing::Each;
using ::testing::FloatNear;

const GroupOptions kGroup = {.learning_rate = 0.1};
const StepInput kStep = {.groups = {&kGroup, 1}};

class DistributedFusedAdamTest : public DeviceTest {};
ON_HOST_AND_GPU(DistributedFusedAdamTest);

TEST_P(DistributedFusedAdamTest, StepsAloneInBuffersThatTheCallerSupplies) {
  for (const bool contiguous : {false, true}) {
    std::vector<ShardedParameter> parameters;
    std::vector<LocalGradient> gradients;
    for (const uint64_t size : {3, 5000, 129}) {
      gradients.push_back(
          {parameters.size(), Place(std::vector<uint16_t>(size, 0x3f80))});
      parameters.push_back(
          {.dtype = DType::kBFloat16,
           .size = size,
           .weight = Place(std::vector<uint16_t>(size, 0x3f80))});
    }
    int buffers = 0;
    const auto allocate = [&](ShardedBuffer, uint64_t bytes) {
      ++buffers;
      const uint64_t slack = device().is_host() ? 63 : 0;
      char* memory = Place(std::vector<char>(bytes + slack, -1));
      return memory + -reinterpret_cast<uintptr_t>(memory) % 64;
    };
    auto adam = Must(DistributedFusedAdam::Create(
        Must(Communicator::Alone(device())), parameters,
        {.contiguous_gradients = contiguous,
         .contiguous_parameters = contiguous,
         .masters = ShardedMasters::kRemainders,
         .allocate = allocate}));
    EXPECT_EQ(buffers, contiguous ? 4 : 2);
    for (int step = 0; step < 2; ++step) {
      Must(adam.AddGradients(gradients));
      Must(adam.Step(kStep));
    }
    for (size_t i = 0; i < parameters.size(); ++i) {
      std::vector<float> moment(parameters[i].size), master(moment);
      UnshardedState state = {moment.data(), nullptr, master.data()};
      Must(adam.ReadState(i, state));
      EXPECT_EQ(state.step_count, 2);
      EXPECT_THAT(moment, Each(FloatNear(0.19F, 1e-6F)));
      EXPECT_THAT(master, Each(FloatNear(0.8F, 1e-6F)));
      EXPECT_THAT(Read<uint16_t>(adam.places()[i].weight, master.size()),
                  Each(0x3f4d));
    }
  }
}

TEST(ShardedAdamTest, BucketsStartInOrderWhateverOrderGradientsComeIn) {
  OnRanks(3, [](Communicator& ranks) {
    std::vector<float> a(48, 1), b(48, 1);
    const std::vector<float> gradient(48, ranks.rank() == 0 ? -1 : 2);
    const std::vector<ShardedParameter> parameters = {
        {.size = 48, .weight = a.data()}, {.size = 48, .weight = b.data()}};
    auto adam = Must(
        DistributedFusedAdam::Create(ranks, parameters, {.bucket_bytes = 96}));
    const auto add = [&](uint64_t parameter) {
      const LocalGradient one = {parameter, gradient.data()};
      return adam.AddGradients({&one, 1});
    };
    const uint64_t first = ranks.rank() % 2;
    Must(add(first));
    EXPECT_EQ(adam.reduced_buckets(), first == 0 ? 2 : 0);
    EXPECT_TRUE(absl::IsFailedPrecondition(add(first)));
    EXPECT_TRUE(absl::IsInvalidArgument(add(2)));
    Must(add(1 - first));
    EXPECT_EQ(adam.reduced_buckets(), 4);
    Must(adam.Step(kStep));
    EXPECT_THAT(a, Each(FloatNear(0.9F, 1e-6F)));
    EXPECT_EQ(a, b);
  });
}

TEST(ShardedAdamTest, EveryElementHasOnePlaceInRandomLayouts) {
  std::mt19937 random(1);
  char weight = 0;
  for (int trial = 0; trial < 300; ++trial) {
    SCOPED_TRACE(trial);
    std::vector<ShardedParameter> parameters(random() % 12);
    for (ShardedParameter& parameter : parameters) {
      parameter = {.dtype = static_cast<DType>(1 + random() % 3),
                   .size = random() % (random() % 2 == 0 ? 20 : 20000),
                   .weight = &weight,
                   .starts_bucket = random() % 5 == 0};
    }
    const int shards = static_cast<int>(1 + random() % 7);
    const zero::Layout layout =
        Must(zero::PlanLayout(parameters,
                              {.bucket_bytes = uint64_t{1} << random() % 18,
                               .contiguous_gradients = true},
                              shards));
    std::vector<int> uses(layout.gradients_bytes / sizeof(float));
    for (const zero::ParameterLayout& of : layout.parameters) {
      uint64_t covered = 0;
      uint64_t origin = 0;
      for (const zero::Fragment& fragment : of.fragments) {
        const zero::Bucket& bucket = layout.buckets[fragment.bucket];
        const uint64_t at =
            bucket.gradients_offset / sizeof(float) + fragment.in_bucket;
        if (covered == 0) origin = at;
        ASSERT_EQ(fragment.start, covered);
        ASSERT_EQ(at, origin + covered);
        ASSERT_EQ(covered % 8 + at % 8, 0);
        ASSERT_LT(fragment.rank, shards);
        ASSERT_EQ((fragment.in_bucket + fragment.size - 1) / bucket.shard_size,
                  fragment.rank);
        for (uint64_t i = 0; i < fragment.size; ++i) {
          ASSERT_EQ(uses.at(at + i)++, 0);
        }
        covered += fragment.size;
      }
      ASSERT_EQ(covered, of.parameter.size);
    }
  }
}

TEST(ShardedAdamTest, PlansMoreThan2ToThe32Elements) {
  char weight = 0;
  const ShardedParameter huge = {.size = (uint64_t{5} << 30) + 3,
                                 .weight = &weight};
  const zero::Layout layout = Must(zero::PlanLayout({&huge, 1}, {}, 3));
  const zero::Fragment& last = layout.parameters[0].fragments.back();
  EXPECT_EQ(last.start + last.size, huge.size);
  EXPECT_LT(layout.staging_offset - huge.size * 4 / 3, 1024);
}

}  // namespace
}  // namespace gpumemd
