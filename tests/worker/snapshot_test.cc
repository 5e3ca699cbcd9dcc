#include "gpumemd/snapshot.h"

#include <filesystem>
#include <fstream>
#include <numeric>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "client/worker/checkpoint/reader.h"
#include "client/worker/state/digester.h"
#include "gpumemd/load.h"
#include "gpumemd/run.h"
#include "kernels/column.h"
#include "platform/text.h"
#include "tests/worker/ranks_in_threads.h"

namespace gpumemd::snapshot {
namespace {

using ::testing::HasSubstr;

// Over two blocks, and cut by no number of ranks at a byte of its mask.
constexpr int64_t kSize = 300'007;

float WeightAt(uint64_t i) { return static_cast<float>(i); }
float MomentAt(uint64_t i) { return static_cast<float>(i % 1000) * 0x1p-40F; }
bool KeptAt(uint64_t i) { return i % 3 == 0; }

// One rank of a job that shards "w", with a mask and scaled 16-bit moments.
class Rank {
 public:
  explicit Rank(Communicator& group)
      : group_(group),
        start_(kSize * group.rank() / group.size()),
        size_(kSize * (group.rank() + 1) / group.size() - start_) {}

  absl::StatusOr<Run> Resume(
      Client& client, const std::string& fallback = "",
      decltype(RunOptions::check_snapshot) check = nullptr) {
    const RunSpec spec = {.weights = {{"w", DType::kFloat32, {size_}},
                                      {"frozen", DType::kInt32, {5}}},
                          .buffers = {{"rank", DType::kInt32, {}}},
                          .optimizers = {{Rule::kAdam,
                                          {{.masked = fallback.empty(),
                                            .state_dtype = DType::kFloat16,
                                            .scaled_state = true}}}},
                          .shards = {{0, {kSize}, start_}}};
    return Run::Resume(client, "job", Device::Host(), spec,
                       {.group = &group_,
                        .first_step = 39,
                        .fallbacks = {fallback},
                        .check_snapshot = std::move(check)});
  }

  Run Begin(Client& client) {
    Run run = Must(Resume(client));
    const Parameter parameter = run.optimizer(0).parameters()[0];
    auto* moments = static_cast<uint16_t*>(parameter.first_moment.data);
    for (int64_t i = 0; i < size_; ++i) {
      static_cast<float*>(parameter.weight)[i] = WeightAt(start_ + i);
      parameter.first_moment.scales[i / kernels::kScaleBlock] = 0x1p-42F;
      moments[i] = kernels::Float16::Narrow(MomentAt(start_ + i) * 0x1p42F);
      parameter.mask[i / 8] |= (KeptAt(start_ + i) ? 1 : 0) << (i % 8);
    }
    std::iota(static_cast<int*>(run.weight(1).data()),
              static_cast<int*>(run.weight(1).data()) + 5, 0);
    *static_cast<int*>(run.buffer(0).data()) = 100 + group_.rank();
    Must(run.Begin(""));
    Must(run.Commit(absl::StrCat("of rank ", group_.rank())));
    Must(run.Protect());
    return run;
  }

  void ExpectRestored(const Run& run, int ranks_then) const {
    EXPECT_EQ(run.step(), 40);
    EXPECT_EQ(run.recovery().state,
              absl::StrCat("of rank ", group_.rank() % ranks_then));
    EXPECT_EQ(*static_cast<int*>(run.buffer(0).data()),
              100 + (ranks_then == group_.size() ? group_.rank() : 0));
    EXPECT_EQ(static_cast<int*>(run.weight(1).data())[4], 4);
    const Parameter parameter = run.optimizer(0).parameters()[0];
    EXPECT_TRUE(parameter.masked);
    const auto* moments = static_cast<uint16_t*>(parameter.first_moment.data);
    for (int64_t i = 0; i < size_; ++i) {
      ASSERT_EQ(static_cast<float*>(parameter.weight)[i], WeightAt(start_ + i));
      ASSERT_EQ(kernels::Float16::Widen(moments[i]) *
                    parameter.first_moment.scales[i / kernels::kScaleBlock],
                MomentAt(start_ + i));
      ASSERT_EQ((parameter.mask[i / 8] >> (i % 8)) & 1, KeptAt(start_ + i));
    }
  }

 private:
  Communicator& group_;
  int64_t start_;
  int64_t size_;
};

class SnapshotTest : public DeviceTest {
 protected:
  void TearDown() override { std::filesystem::remove_all(folder_); }

  void WriteOnRanks(int size) {
    OnRanks(size, [&](Communicator& group) {
      gpumemd::Run run = Rank(group).Begin(client());
      Writer writer;
      Must(writer.Start(run, path_));
      const Info info = Must(writer.Wait());
      EXPECT_EQ(info.total_bytes, std::filesystem::file_size(path_));
      Must(run.Close());
    });
  }

  void RestoreOnRanks(int size, int size_then, const std::string& fallback) {
    OnRanks(size, [&](Communicator& group) {
      Rank rank(group);
      gpumemd::Run run = Must(rank.Resume(client(), fallback));
      rank.ExpectRestored(run, size_then);
      Must(run.Begin(run.recovery().state));
      Must(run.Finish());
    });
  }

  void Delete(const std::string& pool) {
    Must(Must(client().OpenPool(pool, Device::Host())).Delete());
  }

  // The live pool of a rank, and its host copies.
  void DeleteRank(const std::string& pool) {
    Delete(pool + ".copies");
    Delete(pool);
  }

  const std::string folder_ =
      ::testing::TempDir() + "snapshot-" + RandomToken();
  const std::string path_ = folder_ + "/job.safetensors";
};

TEST_P(SnapshotTest, ComesBackAtAnyNumberOfRanks) {
  WriteOnRanks(3);
  // First over pools of another number of ranks, and then over none.
  RestoreOnRanks(2, 3, path_);
  DeleteRank("job.rank2");
  for (const int size : {1, 3, 4}) RestoreOnRanks(size, 3, path_);
}

TEST_P(SnapshotTest, AllRanksFallBackOrAllFailIfOneLostItsPools) {
  WriteOnRanks(3);
  DeleteRank("job.rank1");
  const std::string torn = folder_ + "/torn";
  std::filesystem::copy_file(path_, torn);
  std::fstream(torn).seekp(kBlockBytes + 9).put('\xff');
  for (const auto& [fallback, words] :
       {std::pair(torn, "corrupt"), {folder_ + "/absent", "no snapshot"}}) {
    OnRanks(3, [&](Communicator& group) {
      const absl::Status status =
          Rank(group).Resume(client(), fallback).status();
      EXPECT_THAT(status.ToString(), HasSubstr(words));
    });
    Pool kept =
        Must(client().OpenPool("job", Device::Host(), {.read_only = true}));
    Must(kept.FindTensor("weights/w"));
  }
  RestoreOnRanks(3, 3, path_);
}

TEST_P(SnapshotTest, IsNotNeededWhileAHostCopyIsLeft) {
  WriteOnRanks(3);
  Delete("job.rank1");
  OnRanks(3, [&](Communicator& group) {
    Rank rank(group);
    const gpumemd::Run run = Must(rank.Resume(client(), path_));
    EXPECT_EQ(run.recovery().source,
              group.rank() == 1 ? RunSource::kHostCopy : RunSource::kLive);
    rank.ExpectRestored(run, 3);
  });
}

TEST_P(SnapshotTest, IsTheSameFromOutsideAndRestoresWithNoFile) {
  WriteOnRanks(3);
  const std::string other = folder_ + "/from outside";
  EXPECT_EQ(Must(SavePool(client(), "job", other)).step, 40);
  const Reader ours = Must(Reader::Open(path_));
  const Reader theirs = Must(Reader::Open(other));
  ASSERT_EQ(ours.layout().tensors, theirs.layout().tensors);
  for (const auto& [name, tensor] : ours.layout().tensors) {
    EXPECT_TRUE(Must(ours.ReadTensor(name)) == Must(theirs.ReadTensor(name)))
        << name;
  }
  std::vector<float> weight(kSize);
  const Destination into = {{"w", DType::kFloat32, {kSize}}, weight.data()};
  EXPECT_EQ(Must(CopyWeights(client(), "job", {&into, 1}, Device::Host())), 40);
  for (int64_t i = 0; i < kSize; ++i) ASSERT_EQ(weight[i], WeightAt(i));

  EXPECT_THAT(SavePool(client(), "job.rank1", other).status().ToString(),
              HasSubstr("give the job's name"));
  DeleteRank("job.rank2");
  EXPECT_THAT(SavePool(client(), "job", other).status().ToString(),
              HasSubstr("rank 2 has no pool"));
  DeleteRank("job.rank1");
  DeleteRank("job");
  Must(RestorePool(client(), "job", other));
  RestoreOnRanks(2, 3, folder_ + "/absent");
}

TEST_P(SnapshotTest, OneRanksRefusalOfTheStateKeepsEveryPool) {
  WriteOnRanks(3);
  OnRanks(2, [&](Communicator& group) {
    const auto check = [&](std::string_view state, int ranks) {
      EXPECT_EQ(std::string(state), absl::StrCat("of rank ", group.rank()));
      EXPECT_EQ(ranks, 3);
      return group.rank() == 1 ? absl::AbortedError("not mine")
                               : absl::OkStatus();
    };
    EXPECT_THAT(Rank(group).Resume(client(), path_, check).status().ToString(),
                HasSubstr("not mine"));
  });
  EXPECT_EQ(Must(SavePool(client(), "job", path_)).step, 40);
}

TEST_P(SnapshotTest, ADigestSeesEveryByteAndItsPlaceButNotItsAddress) {
  const auto digest = [](const std::string& bytes, size_t first = 0) {
    return state::DigestOf(&bytes[first], bytes.size() - first);
  };
  const std::string text =
      "one word"
      "and more"
      "end";
  std::set<uint64_t> seen = {digest(text), digest("and more"
                                                  "one word"
                                                  "end")};
  for (size_t i = 0; i < text.size(); ++i) {
    std::string changed = text;
    changed[i] ^= 1;
    seen.insert(digest(changed));
    const std::string shifted = std::string(i, ' ') + text;
    EXPECT_EQ(digest(shifted, i), digest(text));
  }
  EXPECT_EQ(seen.size(), text.size() + 2);
}

TEST_P(SnapshotTest, RanksThatShareNoFolderAllFail) {
  OnRanks(2, [&](Communicator& group) {
    gpumemd::Run run = Rank(group).Begin(client());
    const std::string own = absl::StrCat(folder_, "/", group.rank(), "/job");
    EXPECT_THAT(Writer().Start(run, own).ToString(),
                HasSubstr("that they share"));
  });
  EXPECT_TRUE(std::filesystem::is_empty(folder_ + "/0"));
}

TEST_P(SnapshotTest, AJobSharesAWeightOfALoadedPool) {
  std::filesystem::create_directories(folder_);
  const auto load = [&](const std::string& name, char value) {
    const std::string header =
        R"({"w":{"dtype":"U8","shape":[4],"data_offsets":[0,4]}})";
    const uint64_t length = header.size();
    std::ofstream(path_, std::ios::binary)
        << BytesOf(length) << header << std::string(4, value);
    return Must(LoadPool(client(), name, path_, Device::Host()));
  };
  const auto resume = [&](const Pool& base, void* data = nullptr) {
    const StateTensor weight = {.spec = {"weights/w", DType::kUInt8, {4}},
                                .data = data,
                                .shared_pool = base.name(),
                                .shared_name = "w"};
    return Run::Resume(client(), "job", Device::Host(), StateTable{{weight}});
  };
  {
    Pool base = load("first", 'a');
    gpumemd::Run run = Must(resume(base));
    EXPECT_EQ(run.tensor(0).data(), Must(base.FindTensor("w")).data());
    EXPECT_TRUE(run.tensor(0).read_only());
    ASSERT_TRUE(run.Begin().ok() && run.Commit().ok() && run.Close().ok());
  }
  EXPECT_THAT(resume(load("other", 'b')).status().ToString(),
              HasSubstr("has other values than the job had"));
  const Pool same = load("same", 'a');
  char elsewhere[4];
  EXPECT_THAT(resume(same, elsewhere).status().ToString(),
              HasSubstr("does not lie in pool"));
  EXPECT_EQ(Must(resume(same)).step(), 1);
}

TEST_P(SnapshotTest, CancellingLeavesThePathAsItWas) {
  WriteOnRanks(1);
  const std::string id = Must(Reader::Open(path_)).Find(kIdKey);
  const Progress stop = [](uint64_t done, uint64_t) {
    return done < kBlockBytes;
  };
  EXPECT_TRUE(absl::IsCancelled(
      SavePool(client(), "job", path_, {.progress = stop}).status()));
  EXPECT_EQ(Must(Reader::Open(path_)).Find(kIdKey), id);
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder_), {}), 1);
}

INSTANTIATE_TEST_SUITE_P(On, SnapshotTest, ::testing::Values(false),
                         [](const auto&) { return "Host"; });

}  // namespace
}  // namespace gpumemd::snapshot
