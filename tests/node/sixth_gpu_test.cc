// Resume and snapshots on a GPU other than the first. test_eight_gpus.py runs
// this on the fake driver and runtime, and checks where it makes contexts.
#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "client/memory/local_devices.h"
#include "gpumemd/run.h"
#include "gpumemd/snapshot.h"
#include "gpumemd/v1/admin_service.pb.h"
#include "tests/support/checks.h"
#include "tests/support/test_daemon.h"

namespace gpumemd {
namespace {

using testing::HasSubstr;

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

  static void Step(gpumemd::Run& run, uint64_t step) {
    ASSERT_OK(run.BeforeUpdate());
    Fill(run.tensor(0), step);
    ASSERT_OK(run.Commit(absl::StrCat("after ", step)));
  }

  // Every byte says how many steps are done. The last has a host copy.
  static void TrainThreeSteps(gpumemd::Run& run) {
    ASSERT_OK(run.Begin("after 0"));
    for (uint64_t step = 1; step <= 3; ++step) Step(run, step);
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

class LostGpuTest : public SixthGpuTest {
 protected:
  // Ends a job after step 3 with its snapshot at step 1, and breaks its GPU.
  // The first step is done with the options `first`.
  void LoseGpu(const RunOptions& first) {
    {
      ASSERT_OK_AND_ASSIGN(gpumemd::Run run, Resume(first));
      ASSERT_OK(run.Begin("after 0"));
      Step(run, 1);
      snapshot::Writer writer;
      ASSERT_OK(writer.Start(run, file_));
      ASSERT_OK(writer.Wait());
    }
    {
      ASSERT_OK_AND_ASSIGN(gpumemd::Run run, Resume(options_));
      Step(run, 2);
      Step(run, 3);
    }
    BreakGpu();
  }

  void BreakGpu() {
    daemon_.Kill();
    std::ofstream(fault_).close();
    ASSERT_OK(daemon_.Start());
    device_ = Device::Gpu(2);
  }

  void MendGpu() {
    daemon_.Kill();
    std::filesystem::remove(fault_);
    ASSERT_OK(daemon_.Start());
  }

  void ExpectRefusal() {
    const absl::Status status = Resume(options_).status();
    EXPECT_EQ(status.code(), absl::StatusCode::kFailedPrecondition);
    EXPECT_THAT(status.message(), HasSubstr("the job keeps no host copies"));
    EXPECT_THAT(status.message(), HasSubstr("`gpumemctl delete job`"));
    EXPECT_THAT(daemon_.log(), testing::Not(HasSubstr("POOL_REPLACED")));
  }

  void TearDown() override { std::filesystem::remove(fault_); }

  // The fake driver's file for the GPU that is this program's cuda:5.
  const std::string fault_ =
      absl::StrCat(std::getenv("GPUMEMD_DEVICE_DIR"), "/faulty-1");
  const std::string file_ = daemon_.directory() + "/job.safetensors";
  const RunOptions options_ = {.fallbacks = {file_},
                               .first_fallback_is_own = true,
                               .host_copies = false};
};

TEST_F(LostGpuTest, JobWithoutHostCopiesKeepsItsLivePoolUntilTheGpuIsBack) {
  ASSERT_NO_FATAL_FAILURE(LoseGpu(options_));
  ExpectRefusal();
  std::filesystem::remove(file_);
  ExpectRefusal();
  ASSERT_NO_FATAL_FAILURE(MendGpu());
  ExpectResumesFrom(RunSource::kLive, options_);
}

TEST_F(LostGpuTest, HostCopiesOfAnEarlierProcessDoNotFreeTheLivePool) {
  ASSERT_NO_FATAL_FAILURE(LoseGpu({}));
  ExpectRefusal();
  ASSERT_NO_FATAL_FAILURE(MendGpu());
  ExpectResumesFrom(RunSource::kLive, options_);
}

TEST_F(LostGpuTest, JobWithoutHostCopiesTakesItsSnapshotOnceItIsDeleted) {
  ASSERT_NO_FATAL_FAILURE(LoseGpu(options_));
  v1::ListPoolsResponse listed;
  ASSERT_OK(daemon_.Admin(v1::ListPoolsRequest(), listed));
  v1::DeletePoolRequest request;
  request.set_name(listed.pools(0).name());
  google::protobuf::Empty response;
  ASSERT_OK(daemon_.Admin(request, response));
  ASSERT_OK_AND_ASSIGN(const gpumemd::Run run, Resume(options_));
  EXPECT_EQ(run.recovery().source, RunSource::kSnapshot);
  EXPECT_EQ(run.recovery().state, "after 1");
  ExpectHolds(run.tensor(0), 1);
}

TEST_F(LostGpuTest, JobWithHostCopiesGoesOnFromThem) {
  {
    ASSERT_OK_AND_ASSIGN(gpumemd::Run run, Resume());
    TrainThreeSteps(run);
  }
  ASSERT_NO_FATAL_FAILURE(BreakGpu());
  ExpectResumesFrom(RunSource::kHostCopy);
  EXPECT_THAT(daemon_.log(), HasSubstr("POOL_REPLACED"));
}

}  // namespace
}  // namespace gpumemd
