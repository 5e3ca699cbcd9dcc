#include "gpumemd/fused_adam.h"

#include <cmath>
#include <random>
#include <vector>

#include "tests/worker/device_test.h"

namespace gpumemd {
namespace {

using ::testing::ElementsAre;
using ::testing::FloatNear;
using ::testing::Pointwise;

class FusedAdamTest : public DeviceTest {
 protected:
  Parameter Make(const std::vector<float>& weight) {
    const std::vector<float> zeros(weight.size());
    return {.size = weight.size(),
            .weight = Place(weight),
            .gradient = Place(zeros),
            .exp_avg = Place(zeros),
            .exp_avg_sq = Place(zeros),
            .step_count = Place<int64_t>({0}),
            .mask = Place(std::vector<uint8_t>(weight.size() / 8 + 1))};
  }
};
ON_HOST_AND_GPU(FusedAdamTest);

TEST_P(FusedAdamTest, FollowsTheTextbookRuleOnAMeanOfClippedGradients) {
  constexpr size_t kSize = 3000017;  // More tiles than blocks or norm parts.
  std::mt19937 random(1);
  std::uniform_real_distribution<float> uniform(-1, 1);
  std::vector<float> values(kSize);
  for (float& value : values) value = uniform(random);
  const Parameter parameter = Make(values);
  FusedAdam adam = Must(FusedAdam::Create(device(), {&parameter, 1}));
  float* report = Place<float>({0, 0});
  const AdamOptions options = {.learning_rate = 0.01, .weight_decay = 0.1};

  std::vector<double> weight(values.begin(), values.end());
  std::vector<double> m(kSize);
  std::vector<double> v(kSize);
  for (int step = 1; step <= 3; ++step) {
    double squares = 0;
    for (float& value : values) {
      value = uniform(random);
      squares += std::pow(value / 4.0, 2);
    }
    Write(parameter.gradient, values);
    Must(adam.Step({.groups = {&options, 1},
                    .gradient_factor = 0.25,
                    .max_grad_norm = 100,
                    .report = report}));
    EXPECT_NEAR(Read<float>(report, 1)[0], std::sqrt(squares), 1e-3);
    const double factor = 0.25 * 100 / std::sqrt(squares);
    const double bias1 = 1 - std::pow(0.9, step);
    const double bias2 = 1 - std::pow(0.999, step);
    for (size_t i = 0; i < kSize; ++i) {
      const double g = values[i] * factor;
      m[i] = 0.9 * m[i] + 0.1 * g;
      v[i] = 0.999 * v[i] + 0.001 * g * g;
      weight[i] -= 0.01 * (m[i] / bias1 / (std::sqrt(v[i] / bias2) + 1e-8) +
                           0.1 * weight[i]);
    }
  }
  const auto farthest = [&](const void* ours,
                            const std::vector<double>& exact) {
    const std::vector<float> found = Read<float>(ours, kSize);
    size_t far = 0;
    for (size_t i = 0; i < kSize; ++i) {
      far += std::abs(found[i] - exact[i]) < 1e-6 ? 0 : 1;
    }
    return far;
  };
  EXPECT_EQ(farthest(parameter.weight, weight), 0);
  EXPECT_EQ(farthest(parameter.exp_avg, m), 0);
  EXPECT_THAT(Read<int64_t>(parameter.step_count, 1), ElementsAre(3));
}

TEST_P(FusedAdamTest, PrunedWeightsStayZero) {
  const Parameter parameter = Make({1, -4, 2, 3, 5, 5, 5, 5, 0, 0, 0, 1});
  FusedAdam adam = Must(FusedAdam::Create(device(), {&parameter, 1}));
  Must(adam.Prune(0));
  EXPECT_THAT(Read<uint8_t>(parameter.mask, 2),
              ElementsAre(0b00111010, 0b1001));
  Write(parameter.gradient, std::vector<float>(12, 1));
  const AdamOptions options = {.learning_rate = 0.5};
  Must(adam.Step({.groups = {&options, 1}}));
  EXPECT_THAT(Read<float>(parameter.weight, 12),
              Pointwise(FloatNear(1e-6), {0.0, -4.5, 0.0, 2.5, 4.5, 4.5, 0.0,
                                          0.0, -0.5, 0.0, 0.0, 0.5}));
}

TEST_P(FusedAdamTest, BadInputIsRefusedAndChangesNothing) {
  constexpr auto kInvalid = absl::StatusCode::kInvalidArgument;
  Parameter parameter = Make({1, 1, 1, 1, 1, 1});
  Write(parameter.gradient, std::vector<float>(6, 1));
  FusedAdam adam = Must(FusedAdam::Create(device(), {&parameter, 1}));
  const AdamOptions good;
  const AdamOptions bad = {.beta1 = 1};
  const std::vector<const void*> two(2);
  EXPECT_TRUE(Fails(adam.Step({}), kInvalid, "options for 0 groups"));
  EXPECT_TRUE(Fails(adam.Step({.groups = {&bad, 1}}), kInvalid, "beta1"));
  EXPECT_TRUE(Fails(adam.Step({.groups = {&good, 1}, .gradients = two}),
                    kInvalid, "2 gradients for 1"));
  EXPECT_TRUE(Fails(adam.Prune(0), kInvalid, "fours"));
  EXPECT_TRUE(Fails(adam.Prune(1), kInvalid, "the optimizer has 1"));
  EXPECT_EQ(Read<float>(parameter.weight, 6), std::vector<float>(6, 1));

  parameter.dtype = DType::kInt32;
  EXPECT_TRUE(Fails(FusedAdam::Create(device(), {&parameter, 1}), kInvalid,
                    "must be float32"));
  EXPECT_TRUE(
      absl::IsNotFound(FusedAdam::Create(Device::Gpu(99), {}).status()));
}

}  // namespace
}  // namespace gpumemd
