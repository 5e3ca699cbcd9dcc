#include "gpumemd/fused_optimizer.h"

#include <bit>
#include <cmath>
#include <random>
#include <vector>

#include "gpumemd/loss_scale.h"
#include "gpumemd/multi_tensor.h"
#include "tests/worker/device_test.h"

namespace gpumemd {
namespace {

using ::testing::ElementsAre;
using ::testing::FloatNear;
using ::testing::Pointwise;

class FusedOptimizerTest : public DeviceTest {
 protected:
  Parameter Make(const std::vector<float>& weight) {
    const std::vector<float> zeros(weight.size());
    return {.size = weight.size(),
            .weight = Place(weight),
            .gradient = Place(zeros),
            .first_moment = {Place(zeros)},
            .second_moment = {Place(zeros)},
            .step_count = Place<int64_t>({0}),
            .mask = Place(std::vector<uint8_t>(weight.size() / 8 + 1))};
  }
};
ON_HOST_AND_GPU(FusedOptimizerTest);

TEST_P(FusedOptimizerTest, FollowsTheTextbookRuleOnAMeanOfClippedGradients) {
  constexpr size_t kSize = 3000017;  // More tiles than blocks or norm parts.
  std::mt19937 random(1);
  std::uniform_real_distribution<float> uniform(-1, 1);
  std::vector<float> values(kSize);
  for (float& value : values) value = uniform(random);
  const Parameter parameter = Make(values);
  FusedOptimizer adam =
      Must(FusedOptimizer::Create(device(), Rule::kAdam, {&parameter, 1}));
  float* report = Place<float>({0, 0});
  const GroupOptions options = {.learning_rate = 0.01, .weight_decay = 0.1};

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
  EXPECT_EQ(farthest(parameter.first_moment.data, m), 0);
  EXPECT_THAT(Read<int64_t>(parameter.step_count, 1), ElementsAre(3));
}

TEST_P(FusedOptimizerTest, PrunedWeightsStayZero) {
  const Parameter parameter = Make({1, -4, 2, 3, 5, 5, 5, 5, 0, 0, 0, 1});
  FusedOptimizer adam =
      Must(FusedOptimizer::Create(device(), Rule::kAdam, {&parameter, 1}));
  Must(adam.SetMask(0, Place<uint8_t>({0b00111010, 0b1001})));
  EXPECT_THAT(Read<uint8_t>(parameter.mask, 2),
              ElementsAre(0b00111010, 0b1001));
  Write(parameter.gradient, std::vector<float>(12, 1));
  const GroupOptions options = {.learning_rate = 0.5};
  Must(adam.Step({.groups = {&options, 1}}));
  EXPECT_THAT(Read<float>(parameter.weight, 12),
              Pointwise(FloatNear(1e-6), {0.0, -4.5, 0.0, 2.5, 4.5, 4.5, 0.0,
                                          0.0, -0.5, 0.0, 0.0, 0.5}));
}

// Trains one tensor in float32, and the same in another stored form.
class StoredFormTest : public FusedOptimizerTest {
 protected:
  static constexpr size_t kSize = 2 * 2048 + 131;

  // Magnitudes that differ by far more than float16 spans, from block to block.
  static std::vector<float> Gradient(int step) {
    std::vector<float> values(kSize);
    for (size_t i = 0; i < kSize; ++i) {
      const int exponent = -4 * static_cast<int>(i / 128 % 8);
      values[i] =
          std::ldexp(1.0F + static_cast<float>((i + step) % 5), exponent);
    }
    return values;
  }

  void Train(const Parameter& parameter, Rule rule = Rule::kAdam) {
    auto optimizer =
        Must(FusedOptimizer::Create(device(), rule, {&parameter, 1}));
    const GroupOptions options = {.epsilon = 0, .weight_decay = 0.1};
    for (int step = 0; step < 4; ++step) {
      Write(parameter.gradient, Gradient(step));
      Must(optimizer.Step({.groups = {&options, 1}}));
    }
  }

  std::vector<float> Expected(Rule rule = Rule::kAdam) {
    const Parameter plain = Make(std::vector<float>(kSize, 1));
    Train(plain, rule);
    return Read<float>(plain.weight, kSize);
  }
};
ON_HOST_AND_GPU(StoredFormTest);

TEST_P(StoredFormTest, RemaindersLoseNoBitOfTheMaster) {
  for (const Rule rule : {Rule::kAdam, Rule::kLamb}) {
    Parameter split = Make(std::vector<float>(kSize));
    split.dtype = DType::kBFloat16;
    split.gradient_dtype = DType::kFloat32;
    split.weight = Place(std::vector<uint16_t>(kSize, 0x3f80));
    split.master = {Place(std::vector<int16_t>(kSize)), DType::kInt16};
    split.master_kind = MasterKind::kRemainder;
    Train(split, rule);
    const auto high = Read<uint16_t>(split.weight, kSize);
    const auto low = Read<int16_t>(split.master.data, kSize);
    std::vector<float> joined(kSize);
    for (size_t i = 0; i < kSize; ++i) {
      joined[i] = std::bit_cast<float>(high[i] * 65536 + low[i]);
    }
    EXPECT_EQ(joined, Expected(rule));
  }
}

TEST_P(StoredFormTest, ScalesKeepFloat16MomentsFromUnderflowing) {
  Parameter scaled = Make(std::vector<float>(kSize, 1));
  for (StateArray* moment : {&scaled.first_moment, &scaled.second_moment}) {
    *moment = {Place(std::vector<uint16_t>(kSize)), DType::kFloat16,
               Place(std::vector<float>(kSize / StateArray::kScaleBlock + 1))};
  }
  Train(scaled);
  EXPECT_THAT(Read<float>(scaled.weight, kSize),
              Pointwise(FloatNear(5e-6), Expected()));
}

TEST_P(FusedOptimizerTest, AnOverflowSkipsTheStepAndHalvesTheScale) {
  const Parameter parameter = Make({1});
  auto adam =
      Must(FusedOptimizer::Create(device(), Rule::kAdam, {&parameter, 1}));
  LossScale* state = Place<LossScale>({{.scale = 1024}});
  const GroupOptions options = {.learning_rate = 0.1};
  for (const auto& [gradient, weight] :
       {std::pair{INFINITY, 1.0F}, {512, 0.9F}}) {
    Write<float>(parameter.gradient, {gradient});
    Must(adam.Step({.groups = {&options, 1},
                    .max_grad_norm = INFINITY,
                    .loss_scale = &state->scale,
                    .overflow = &state->overflow}));
    Must(UpdateLossScale(device(), state, {}));
    EXPECT_FLOAT_EQ(Read<float>(parameter.weight, 1)[0], weight);
    EXPECT_EQ(Read<LossScale>(state, 1)[0].scale, 512);
  }
}

TEST_P(FusedOptimizerTest, AListOfTensorsIsMeasuredAndClipped) {
  const std::vector<uint64_t> sizes = {1, 0, 2};
  const std::vector<Operand> x = {
      {Place<float>({3})}, {}, {Place<float>({0, -4})}};
  MultiTensor list = Must(MultiTensor::Create(device(), sizes));
  double* sums = Place<double>({0, 0, 0, 0});
  Must(list.Reduce(Measure::kSumOfSquares, x, sums, sums + 1));
  EXPECT_THAT(Read<double>(sums, 4), ElementsAre(25, 9, 0, 16));
  Must(list.Clip(Measure::kSumOfSquares, sums, 1, x));
  EXPECT_THAT(Read<float>(x[2].data, 2),
              Pointwise(FloatNear(1e-6), {0.0, -0.8}));
  EXPECT_TRUE(Fails(list.Reduce(Measure::kSumOfSquares, {}, sums),
                    absl::StatusCode::kInvalidArgument, "each of 3 sizes"));
}

TEST_P(FusedOptimizerTest, BadInputIsRefusedAndChangesNothing) {
  constexpr auto kInvalid = absl::StatusCode::kInvalidArgument;
  Parameter parameter = Make({1, 1, 1, 1, 1, 1});
  Write(parameter.gradient, std::vector<float>(6, 1));
  FusedOptimizer adam =
      Must(FusedOptimizer::Create(device(), Rule::kAdam, {&parameter, 1}));
  const GroupOptions good;
  const GroupOptions bad = {.beta1 = 1};
  const std::vector<const void*> two(2);
  EXPECT_TRUE(Fails(adam.Step({}), kInvalid, "options for 0 groups"));
  EXPECT_TRUE(Fails(adam.Step({.groups = {&bad, 1}}), kInvalid, "beta1"));
  EXPECT_TRUE(Fails(adam.Step({.groups = {&good, 1}, .gradients = two}),
                    kInvalid, "2 gradients for 1"));
  EXPECT_TRUE(Fails(adam.SetMask(1, nullptr), kInvalid, "the optimizer has 1"));
  EXPECT_EQ(Read<float>(parameter.weight, 6), std::vector<float>(6, 1));

  parameter.dtype = DType::kInt32;
  EXPECT_TRUE(
      Fails(FusedOptimizer::Create(device(), Rule::kAdam, {&parameter, 1}),
            kInvalid, "must have a float32"));
  EXPECT_TRUE(absl::IsNotFound(
      FusedOptimizer::Create(Device::Gpu(99), Rule::kAdam, {}).status()));
}

}  // namespace
}  // namespace gpumemd
