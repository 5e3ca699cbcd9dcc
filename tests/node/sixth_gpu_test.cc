// Resume and snapshots on a GPU other than the first. test_eight_gpus.py runs
// this on the fake driver and runtime, and checks where it makes contexts.
#include <algorithm>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "client/memory/local_devices.h"
#include "gpumemd/run.h"
#include "gpumemd/snapshot.h"
#include "tests/support/checks.h"
#include "tests/support/test_daemon.h"

namespace gpumemd {
namespace {

constexpr int64_t kBytes = 300'007;

class SixthGpuTest : public testing::Test {
 protected:
  absl::StatusOr<gpumemd::Run> Resume(const RunOptions& options = {},
                                      const std::string& name = "job") {
    const StateTable table = {.tensors = {{{"w", DType::kUInt8, {kBytes}}}}};
    return gpumemd::Run::Resume(client_, name, device_, table, options);
  }

  static void Fill(const Tensor& tensor, uint64_t value) {
    const std::string bytes(kBytes, static_cast<char>(value));
    ASSERT_OK_AND_ASSIGN(LocalDevice* const gpu,
                         LocalDeviceOf(tensor.device()));
    ASSERT_OK(gpu->Copy(tensor.data(), bytes.data(), kBytes));
  }

  void ExpectHolds(const Tensor& tensor, uint64_t value) const {
    EXPECT_EQ(tensor.device(), device_);
    std::string bytes(kBytes, '\0');
    ASSERT_OK_AND_ASSIGN(LocalDevice* const gpu, LocalDeviceOf(device_));
    ASSERT_OK(gpu->Copy(bytes.data(), tensor.data(), kBytes));
    EXPECT_EQ(std::ranges::count(bytes, static_cast<char>(value)), kBytes);
  }

  // Every byte says how many steps are done. The last has a host copy.
  static void TrainThreeSteps(gpumemd::Run& run) {
    ASSERT_OK(run.Begin("after 0"));
    for (uint64_t step = 1; step <= 3; ++step) {
      ASSERT_OK(run.BeforeUpdate());
      Fill(run.tensor(0), step);
      ASSERT_OK(run.Commit(absl::StrCat("after ", step)));
    }
    ASSERT_OK(run.Protect());
  }

  void ExpectResumesFrom(RunSource source, const RunOptions& options = {},
                         const std::string& name = "job") {
    ASSERT_OK_AND_ASSIGN(const gpumemd::Run run, Resume(options, name));
    EXPECT_EQ(run.recovery().source, source);
    EXPECT_EQ(run.recovery().state, "after 3");
    ExpectHolds(run.tensor(0), 3);
  }

  TestDaemon daemon_;
  Client client_ = Client::Connect({daemon_.directory()}).value();
  Device device_ = Device::Gpu(5);
};

TEST_F(SixthGpuTest, JobComesBackFromItsLiveCopyAndAfterATearFromTheHost) {
  {
    ASSERT_OK_AND_ASSIGN(gpumemd::Run run, Resume());
    TrainThreeSteps(run);
  }
  ExpectResumesFrom(RunSource::kLive);
  {
    ASSERT_OK_AND_ASSIGN(gpumemd::Run run, Resume());
    ASSERT_OK(run.BeforeUpdate());
    Fill(run.tensor(0), 99);
  }
  ExpectResumesFrom(RunSource::kHostCopy);
}

TEST_F(SixthGpuTest, JobComesBackFromSnapshotsWrittenInsideAndOutside) {
  const std::string inside = daemon_.directory() + "/inside.safetensors";
  const std::string outside = daemon_.directory() + "/outside.safetensors";
  {
    ASSERT_OK_AND_ASSIGN(gpumemd::Run run, Resume());
    TrainThreeSteps(run);
    snapshot::Writer writer;
    ASSERT_OK(writer.Start(run, inside));
    ASSERT_OK(writer.Wait());
  }
  ASSERT_OK(snapshot::SavePool(client_, "job", outside));
  ExpectResumesFrom(RunSource::kSnapshot, {.fallbacks = {inside}}, "second");
  ExpectResumesFrom(RunSource::kSnapshot, {.fallbacks = {outside}}, "third");
}

TEST_F(SixthGpuTest, PlainPoolIsSavedAndRestored) {
  const std::string path = daemon_.directory() + "/pool.safetensors";
  ASSERT_OK_AND_ASSIGN(Pool pool, client_.OpenPool("plain", device_));
  ASSERT_OK_AND_ASSIGN(const Tensor written,
                       pool.GetOrCreateTensor({"w", DType::kUInt8, {kBytes}}));
  Fill(written, 7);
  ASSERT_OK(snapshot::SavePool(client_, "plain", path));
  ASSERT_OK(snapshot::RestorePool(client_, "again", path, device_));
  ASSERT_OK_AND_ASSIGN(Pool again, client_.OpenPool("again", device_));
  ASSERT_OK_AND_ASSIGN(const Tensor restored, again.FindTensor("w"));
  ExpectHolds(restored, 7);
}

TEST_F(SixthGpuTest, JobMovesToTheThirdGpu) {
  {
    ASSERT_OK_AND_ASSIGN(gpumemd::Run run, Resume());
    TrainThreeSteps(run);
  }
  device_ = Device::Gpu(2);
  ExpectResumesFrom(RunSource::kLive);
}

}  // namespace
}  // namespace gpumemd
