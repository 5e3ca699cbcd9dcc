// Muon and compact state, as a C++ program uses them.

#include <cmath>
#include <cstdint>
#include <random>
#include <vector>

#include "client/worker/optimizer/muon/schedule.h"
#include "gpumemd/fused_optimizer.h"
#include "tests/worker/device_test.h"

namespace gpumemd {
namespace {

using ::testing::HasSubstr;

using MuonTest = DeviceTest;
ON_HOST_AND_GPU(MuonTest);

// What the iteration makes of one singular value.
double Iterated(double value) {
  const auto [a, b, c, steps] = NewtonSchulz();
  for (uint32_t i = 0; i < steps; ++i) {
    value = a * value + b * std::pow(value, 3) + c * std::pow(value, 5);
  }
  return value;
}

// A diagonal gradient's singular values are its elements. The limit leaves room
// for two of these matrices at a time on the host, and four on a GPU.
TEST_P(MuonTest, OrthogonalisesMoreMatricesThanItsScratchHolds) {
  constexpr uint32_t kRows = 8, kColumns = 32, kCount = 7;
  constexpr size_t kSize = size_t{kRows} * kColumns;
  constexpr uint64_t kLimit = 8192;
  std::vector<Parameter> parameters;
  std::vector<std::vector<float>> gradients;
  for (uint32_t i = 0; i < kCount; ++i) {
    std::vector<float>& gradient = gradients.emplace_back(kSize);
    for (size_t row = 0; row < kRows; ++row) {
      gradient[row * kColumns + row + i] = static_cast<float>(1 + row + i);
    }
    const std::vector<float> zeros(kSize);
    parameters.push_back({.size = kSize,
                          .weight = Place(zeros),
                          .gradient = Place(gradient),
                          .first_moment = {Place(zeros)},
                          .step_count = Place<int64_t>({0}),
                          .matrix = {kRows, kColumns}});
  }
  const auto create = [&](const MuonOptions& options) {
    return Must(FusedOptimizer::Create(device(), Rule::kMuon, parameters,
                                       nullptr, options));
  };
  FusedOptimizer muon = create({.scratch_limit = kLimit});
  EXPECT_LT(muon.scratch_bytes(), create({}).scratch_bytes());
  const GroupOptions group = {.learning_rate = 1, .beta1 = 0};
  Must(muon.Step({.groups = {&group, 1}}));

  for (uint32_t i = 0; i < kCount; ++i) {
    double squares = 0;
    for (const float value : gradients[i]) squares += value * value;
    const auto weights = Read<float>(parameters[i].weight, kSize);
    for (size_t j = 0; j < kSize; ++j) {
      EXPECT_NEAR(-weights[j], Iterated(gradients[i][j] / std::sqrt(squares)),
                  device().is_host() ? 1e-4 : 0.06);
    }
    EXPECT_EQ(Read<int64_t>(parameters[i].step_count, 1)[0], 1);
  }
}

TEST_P(MuonTest, RefusesAMatrixOfAnotherSize) {
  const std::vector<float> zeros(12);
  const Parameter parameter = {.size = 12,
                               .weight = Place(zeros),
                               .first_moment = {Place(zeros)},
                               .step_count = Place<int64_t>({0}),
                               .matrix = {4, 4}};
  EXPECT_THAT(FusedOptimizer::Create(device(), Rule::kMuon, {&parameter, 1})
                  .status()
                  .ToString(),
              HasSubstr("a 4 by 4 matrix has 16"));
}

TEST_P(MuonTest, StoresCompactMomentsThatTheHostCanDecode) {
  constexpr size_t kSize = 5000, kScales = 79;
  std::mt19937 random(1);
  std::vector<float> gradient(kSize);
  for (float& value : gradient) {
    value = std::uniform_real_distribution<float>(1, 1000)(random);
  }
  const auto moment = [&](DType dtype) {
    return StateArray{Place(std::vector<uint8_t>(kSize)), dtype,
                      Place(std::vector<float>(kScales))};
  };
  const Parameter parameter = {.size = kSize,
                               .weight = Place(std::vector<float>(kSize)),
                               .gradient = Place(gradient),
                               .first_moment = moment(DType::kInt8),
                               .second_moment = moment(DType::kUInt8),
                               .step_count = Place<int64_t>({0})};
  const GroupOptions group = {.beta1 = 0, .beta2 = 0};
  Must(Must(FusedOptimizer::Create(device(), Rule::kAdam, {&parameter, 1}))
           .Step({.groups = {&group, 1}}));
  for (const auto& [array, power] :
       {std::pair(parameter.first_moment, 1), {parameter.second_moment, 2}}) {
    auto codes = Read<uint8_t>(array.data, kSize);
    auto scales = Read<float>(array.scales, kScales);
    std::vector<float> values(kSize);
    Must(StateArray{codes.data(), array.dtype, scales.data()}.Decode(
        kSize, values.data()));
    for (size_t i = 0; i < kSize; ++i) {
      ASSERT_NEAR(values[i] / std::pow(gradient[i], power), 1, 0.125);
    }
  }
  EXPECT_THAT(FusedOptimizer::Create(device(), Rule::kLamb, {&parameter, 1})
                  .status()
                  .ToString(),
              HasSubstr("has compact state"));
}

TEST(MuonScheduleTest, KeepsToItsLimitAndListsEachMatrixOnce) {
  std::mt19937 random(2);
  const auto below = [&](uint32_t end) {
    return static_cast<uint32_t>(random() % end);
  };
  for (int trial = 0; trial < 200; ++trial) {
    std::vector<Parameter> parameters(below(60));
    for (Parameter& parameter : parameters) {
      parameter.matrix = {below(3) * 20, 1 + below(2) * 70, false,
                          below(2) == 1};
    }
    constexpr uint64_t kLimit = 40000;  // More than any one of them needs.
    const muon::Schedule schedule =
        muon::PlanSchedule(parameters, 1 + below(5), 1 + below(5), kLimit);
    EXPECT_LE(schedule.workspace_elements, kLimit);
    ASSERT_EQ(schedule.order.size(), parameters.size());
    std::vector<int> listed(parameters.size());
    for (const muon::Chunk& chunk : schedule.chunks) {
      for (uint32_t i = 0; i < chunk.count; ++i) {
        const uint32_t index = schedule.order[chunk.first + i];
        EXPECT_EQ(parameters[index].matrix.rows, chunk.rows);
        EXPECT_EQ(parameters[index].matrix.columns, chunk.columns);
        ++listed[index];
      }
    }
    for (size_t i = 0; i < parameters.size(); ++i) {
      EXPECT_EQ(listed[i], parameters[i].matrix.rows != 0 ? 1 : 0);
    }
  }
}

}  // namespace
}  // namespace gpumemd
