#include "gpumemd/gradient_averager.h"

#include <vector>

#include "client/worker/gradients/pack.h"
#include "tests/worker/ranks_in_threads.h"

namespace gpumemd {
namespace {

using kernels::PackType;
using ::testing::ElementsAre;
using ::testing::IsEmpty;

TEST(GradientAveragerTest, SendsBucketsInOrderAndFetchesWhatIsMissing) {
  OnRanks(2, [](Communicator& group) {
    const std::vector<GradientSpec> specs = {{"a", DType::kFloat32, 2},
                                             {"b", DType::kFloat64, 1},
                                             {"c", DType::kFloat32, 1}};
    auto averager =
        Must(GradientAverager::Create(group, specs, {.bucket_bytes = 1}));
    const bool first = group.rank() == 0;
    std::vector<float> a = {first ? 1.0F : 3.0F, 8};
    double b = 5;
    float c = first ? 0 : 1;
    Must(averager.Ready(0, a.data()));
    EXPECT_EQ(averager.started_buckets(), 0);
    Must(averager.Ready(2, &c));
    EXPECT_EQ(averager.started_buckets(), 1);
    EXPECT_EQ(c, first ? 0 : 1);
    EXPECT_TRUE(Fails(averager.Ready(2, &c),
                      absl::StatusCode::kFailedPrecondition, "had been sent"));

    const std::vector<void*> own = {a.data(), first ? &b : nullptr, &c};
    const std::vector<size_t> wanted = Must(averager.Finish(own));
    if (first) {
      EXPECT_THAT(wanted, IsEmpty());
    } else {
      EXPECT_THAT(wanted, ElementsAre(1));
      Must(averager.Fetch(std::vector<void*>{nullptr, &b, nullptr}));
    }
    EXPECT_THAT(a, ElementsAre(2, 8));
    EXPECT_EQ(b, 2.5);
    EXPECT_EQ(c, 0.5);
  });
}

TEST(GradientAveragerTest, OneRanksBadSpecFailsOnAll) {
  OnRanks(2, [](Communicator& group) {
    const GradientSpec spec = {
        "w", group.rank() == 0 ? DType::kFloat32 : DType::kInt32, 1};
    EXPECT_THAT(
        std::string(
            GradientAverager::Create(group, {&spec, 1}).status().message()),
        ::testing::HasSubstr("is int32"));
  });
}

class PackTest : public DeviceTest {};
ON_HOST_AND_GPU(PackTest);

TEST_P(PackTest, KeepsBitsAddsAndZeroes) {
  // A signalling NaN of each format, a subnormal and a negative zero.
  const std::vector<uint16_t> odd = {0x7c01, 0x7f81, 0x0001, 0x8000, 0xffff};
  uint16_t* copy = Place(std::vector<uint16_t>(5));
  float* sums = Place<float>({1, 2, 3});
  float* cleared = Place<float>({1, 2, 3});
  const std::vector<kernels::PackRange> ranges = {
      {copy, Place(odd), 5, PackType::kBFloat16, PackType::kBFloat16},
      {sums, Place<uint16_t>({0x4200, 0x4600}), 2, PackType::kFloat32,
       PackType::kFloat16, true, 3},
      {cleared + 1, nullptr, 1}};
  Must(Pack(device(), ranges, nullptr));
  EXPECT_EQ(Read<uint16_t>(copy, 5), odd);
  EXPECT_THAT(Read<float>(sums, 3), ElementsAre(2, 4, 3));
  EXPECT_THAT(Read<float>(cleared, 3), ElementsAre(1, 0, 3));
}

}  // namespace
}  // namespace gpumemd
