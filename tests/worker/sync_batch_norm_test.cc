#include "gpumemd/sync_batch_norm.h"

#include <cmath>
#include <random>
#include <vector>

#include "kernels/float_type.h"
#include "tests/worker/device_test.h"

namespace gpumemd {
namespace {

using ::testing::HasSubstr;

class SyncBatchNormTest : public DeviceTest {
 protected:
  static SyncBatchNorm Alone() {
    return Must(SyncBatchNorm::Create(Must(Communicator::Alone(device()))));
  }

  // Each tensor is an allocation of its exact size, for compute-sanitizer.
  template <typename Format>
  void CheckBothWays(const BatchShape& shape, double tolerance) {
    using Storage = typename Format::Storage;
    const int64_t size = shape.outer * shape.channels * shape.inner;
    std::mt19937 random(size);
    std::normal_distribution<float> normal(1, 2);
    std::vector<Storage> x(size), dy(size);
    for (Storage& value : x) value = Format::Narrow(normal(random));
    for (Storage& value : dy) value = Format::Narrow(normal(random));

    SyncBatchNorm norm = Alone();
    const BatchNormInput input = {
        .shape = shape,
        .input = Place(x),
        .saved = Place(std::vector<float>(BatchNormInput::kSavedPerChannel *
                                          shape.channels)),
        .workspace =
            Place(std::vector<char>(Must(norm.WorkspaceBytes(shape)), -1))};
    Storage* output = Place(dy);
    Storage* input_gradient = Place(dy);
    Must(norm.Forward(input, {.output = output, .relu = true, .epsilon = 0}));
    Must(norm.Backward(input, {.output_gradient = Place(dy),
                               .relu_output = output,
                               .input_gradient = input_gradient}));
    const auto y = Read<Storage>(output, size);
    const auto dx = Read<Storage>(input_gradient, size);

    for (int64_t channel = 0; channel < shape.channels; ++channel) {
      std::vector<int64_t> members;
      members.reserve(shape.outer * shape.inner);
      for (int64_t i = 0; i < shape.outer * shape.inner; ++i) {
        members.push_back((i / shape.inner * shape.channels + channel) *
                              shape.inner +
                          i % shape.inner);
      }
      const auto mean_of = [&](auto term) {
        double sum = 0;
        for (const int64_t i : members) sum += term(i);
        return sum / static_cast<double>(members.size());
      };
      const double mean = mean_of([&](auto i) { return Format::Widen(x[i]); });
      const double deviation = std::sqrt(mean_of(
          [&](auto i) { return std::pow(Format::Widen(x[i]) - mean, 2); }));
      const auto z = [&](auto i) {
        return (Format::Widen(x[i]) - mean) / deviation;
      };
      const auto g = [&](auto i) {
        return Format::Widen(y[i]) > 0 ? Format::Widen(dy[i]) : 0;
      };
      const double mean_g = mean_of(g);
      const double mean_gz = mean_of([&](auto i) { return g(i) * z(i); });
      for (const int64_t i : members) {
        ASSERT_NEAR(Format::Widen(y[i]), std::max(z(i), 0.0), tolerance);
        ASSERT_NEAR(Format::Widen(dx[i]),
                    (g(i) - mean_g - z(i) * mean_gz) / deviation, tolerance);
      }
    }
  }
};
ON_HOST_AND_GPU(SyncBatchNormTest);

TEST_P(SyncBatchNormTest, MatchesFloat64InEveryLayout) {
  for (BatchShape shape : std::vector<BatchShape>{{3, 5, 576},
                                                  {2, 3, 1023},
                                                  {9, 16, 49},
                                                  {5, 3, 49},
                                                  {5, 8, 196},
                                                  {70, 13, 1},
                                                  {3000, 24, 1},
                                                  {17, 600, 1},
                                                  {5, 2, 9000},
                                                  {0, 4, 64},
                                                  {2, 4, 0}}) {
    SCOPED_TRACE(::testing::Message() << shape.outer << " x " << shape.channels
                                      << " x " << shape.inner);
    CheckBothWays<kernels::Float32>(shape, 1e-5);
    shape.dtype = DType::kBFloat16;
    CheckBothWays<kernels::BFloat16>(shape, 0.02);
  }
}

TEST_P(SyncBatchNormTest, RefusesWhatIsMissingOrImpossible) {
  SyncBatchNorm norm = Alone();
  for (const BatchShape& shape : std::vector<BatchShape>{
           {-1, 1, 1}, {1, 0, 1}, {int64_t{1} << 40, 4, int64_t{1} << 40}}) {
    EXPECT_TRUE(absl::IsInvalidArgument(norm.WorkspaceBytes(shape).status()));
  }
  float* memory = Place(std::vector<float>(4096));
  BatchNormInput input = {.shape = {2, 1}, .input = memory, .saved = memory};
  const auto refusal = [&](const BatchNormForward& forward) {
    return norm.Forward(input, forward).ToString();
  };
  EXPECT_THAT(refusal({.output = memory}), HasSubstr("needs workspace"));
  input.workspace = memory;
  EXPECT_THAT(refusal({}), HasSubstr("needs output"));
  EXPECT_THAT(refusal({.output = memory, .running_mean = memory}),
              HasSubstr("needs running_variance"));
  input.statistics = BatchStatistics::kRunning;
  EXPECT_THAT(refusal({.output = memory}), HasSubstr("needs running_mean"));
}

}  // namespace
}  // namespace gpumemd
