#include "gpumemd/sparsity.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include "tests/worker/device_test.h"

namespace gpumemd::sparsity {
namespace {

using ::testing::ElementsAre;

class SparsityTest : public DeviceTest {};
ON_HOST_AND_GPU(SparsityTest);

TEST_P(SparsityTest, PrunesCompressesAndComesBack) {
  float* weight = Place<float>({1, -2, 3, 4, 5, 5, 5, 0});
  float* gradient = Place(std::vector<float>(9, NAN));
  uint8_t* mask = Place(std::vector<uint8_t>(MaskBytes(8), 0xff));
  uint32_t* fault = Place<uint32_t>({0});
  Must(ComputeMask(device(), {.data = weight, .size = 8}, Pattern::k1d, mask,
                   fault, nullptr));
  EXPECT_THAT(Read<uint8_t>(mask, 4), ElementsAre(0b0011'1100, 0, 0, 0));

  const MaskedTensor tensors[] = {{weight, DType::kFloat32, 8, mask},
                                  {gradient + 1, DType::kFloat32, 7, mask}};
  Must(ApplyMasks(device(), tensors, nullptr));
  const auto nan = ::testing::IsNan();
  EXPECT_THAT(Read<float>(gradient, 9),
              ElementsAre(nan, 0, 0, nan, nan, nan, nan, 0, nan));

  const Compressed compressed = {Place(std::vector<float>(4)),
                                 Place<uint8_t>({0}), DType::kFloat32, 8};
  Must(Compress(device(), weight, compressed, fault, nullptr));
  Must(Decompress(device(), compressed, gradient, fault, nullptr));
  EXPECT_THAT(Read<float>(gradient, 8), ElementsAre(0, 0, 3, 4, 5, 5, 0, 0));
  EXPECT_THAT(Read<uint32_t>(fault, 1), ElementsAre(0));
}

TEST(SparsityArgumentsTest, StridesThatLeaveTheTensorAreRefused) {
  const std::vector<float> weight(32);
  alignas(4) uint8_t mask[4];
  const auto code = [&](uint64_t channels, uint64_t rows, Pattern pattern) {
    return ComputeMask(Device::Host(),
                       {weight.data(), DType::kFloat32, 32, channels, rows},
                       pattern, mask, nullptr, nullptr)
        .code();
  };
  EXPECT_EQ(code(1, 8, Pattern::k2dBest), absl::StatusCode::kOk);
  for (const uint64_t stride : {0, 3, 16, 64}) {
    EXPECT_EQ(code(stride, 0, Pattern::k1d),
              absl::StatusCode::kInvalidArgument);
    EXPECT_EQ(code(1, stride, Pattern::k2dBest),
              absl::StatusCode::kInvalidArgument);
  }
}

TEST(SparsityArgumentsTest, TheHostHasNoSparseLinear) {
  alignas(16) const uint16_t weight[16 * 16] = {};
  EXPECT_EQ(
      Linear::Create(Device::Host(),
                     {.weight = weight, .outputs = 16, .inputs = 16}, nullptr)
          .status()
          .code(),
      absl::StatusCode::kFailedPrecondition);
}

TEST(ChannelSearchTest, SeparatesLargeColumnsUnlessCancelled) {
  const std::vector<float> matrix = {9, 8, 7, 6, 1, 1, 1, 1};
  const ChannelOrder found = Must(SearchChannelOrder(matrix, 8, {}));
  EXPECT_EQ(found.kept_before, 19);
  EXPECT_EQ(found.kept_after, 30);
  EXPECT_EQ(found.bound, 30);
  EXPECT_EQ(
      SearchChannelOrder(matrix, 8, {.progress = [](double) { return false; }})
          .status()
          .code(),
      absl::StatusCode::kCancelled);
}

}  // namespace
}  // namespace gpumemd::sparsity
