// What reaches NCCL, and in what order. Ranks are threads, and a recorder
// stands in for NCCL, so these run on the fake driver too.
#include "gpumemd/registration.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <map>
#include <optional>
#include <stdexcept>

#include "client/worker/registration/pluggable_allocator.h"
#include "client/worker/registration/registration_impl.h"
#include "tests/worker/ranks_in_threads.h"

namespace gpumemd {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using Code = absl::StatusCode;
using Kind = BufferReport::Kind;

constexpr uint64_t kMiB = 1 << 20;

// Notes "+4" for a buffer of 4 MiB, "+4w" for a window, and "-4" for their end.
class Recorder final : public Collectives {
 public:
  explicit Recorder(Communicator& group)
      : Collectives(group.rank(), group.size()) {
    set_host(&group.collectives());
  }
  ~Recorder() override {
    NotifyClosing();
    EXPECT_THAT(live_, IsEmpty());
  }

  std::string Name() const override { return "a recorder"; }
  absl::Status Run(const Collective&, Stream) override { return Closed(); }
  absl::Status Synchronize(Stream) override { return absl::OkStatus(); }
  void Shut() override { NotifyClosing(); }
  void* NcclComm() override { return comm; }
  bool MayUseNvls() const override { return has_nvls; }

  absl::StatusOr<RangeHandle> RegisterRange(void* data, uint64_t bytes,
                                            bool window) override {
    if (bytes == refused_bytes) return absl::InternalError("it is refused");
    if (window && declines_windows) return RangeHandle{.window = true};
    EXPECT_TRUE(live_.emplace(data, bytes / kMiB).second);
    Note("+" + std::to_string(bytes / kMiB) + (window ? "w" : ""));
    return RangeHandle{data, window};
  }
  absl::Status DeregisterRange(RangeHandle range) override {
    Note("-" + std::to_string(live_.at(range.handle)));
    live_.erase(range.handle);
    return deregistering;
  }

  void Note(std::string event) { events_.push_back(std::move(event)); }
  std::vector<std::string> Take() { return std::exchange(events_, {}); }

  void* comm = this;
  uint64_t refused_bytes = 0;
  bool declines_windows = false;
  bool has_nvls = false;
  absl::Status deregistering;

 private:
  std::map<void*, uint64_t> live_;
  std::vector<std::string> events_;
};

class RegistrationTest : public testing::TestWithParam<bool> {
 protected:
  void SetUp() override {
    if (GetParam()) {
      SKIP_WITHOUT_GPU();
    }
    daemon_.emplace(TestDaemon::Options{
        .config = "defaults.quota = {host = '200MiB', gpu = '200MiB'}"});
    setenv("GPUMEMD_DIR", daemon_->directory().c_str(), 1);
  }
  void TearDown() override { unsetenv("GPUMEMD_DIR"); }

  static Device device() {
    return GetParam() ? Device::Gpu(0) : Device::Host();
  }
  static Pool Open(int rank, const PoolOptions& options = {}) {
    return Must(Must(Client::Connect())
                    .OpenPool(std::to_string(rank), device(), options));
  }
  static absl::StatusOr<Registration> Register(const Pool& pool, Recorder& nccl,
                                               bool symmetric) {
    return Registration::Impl::Create(pool, nccl, device(), {symmetric});
  }
  static void OnTwo(const std::function<void(Pool&, Recorder&)>& body) {
    OnRanks(2, [&](Communicator& group) {
      Recorder nccl(group);
      Pool pool = Open(group.rank());
      body(pool, nccl);
    });
  }

 private:
  std::optional<TestDaemon> daemon_;
};

TEST_P(RegistrationTest, LateSegmentsAreRegisteredOnceWithNoFurtherCall) {
  for (const bool symmetric : {false, true}) {
    OnTwo([&](Pool& pool, Recorder& nccl) {
      Registration registration = Must(Register(pool, nccl, symmetric));
      EXPECT_EQ(Must(pool.AllocateSegment(4 * kMiB)).imported, !GetParam());
      Must(pool.Allocate(64 * kMiB));
      Must(Must(Register(pool, nccl, symmetric)).End());
      const std::string mark = symmetric ? "w" : "";
      EXPECT_THAT(nccl.Take(), ElementsAre("+4" + mark, "+64" + mark));
      EXPECT_EQ(registration.Report().at(1).kind,
                symmetric ? Kind::kWindow : Kind::kPlain);
      EXPECT_OK(registration.End());
      EXPECT_THAT(nccl.Take(), ElementsAre("-4", "-64"));
      registration = Must(Register(pool, nccl, !symmetric));
      EXPECT_EQ(nccl.Take().size(), 2);
    });
  }
}

TEST_P(RegistrationTest, OrderIsThatOfCreationAndNotOfAddresses) {
  for (const bool a_is_lower : {false, true}) {
    OnTwo([&](Pool& pool, Recorder& nccl) {
      // One of the two fits in a gap, and the other lies beyond it.
      Must(pool.Rehome());
      const bool gap = a_is_lower == (nccl.rank() == 0);
      void* first = Must(pool.AllocateSegment(4 * kMiB, true)).data;
      if (!gap) Must(pool.FreeSegment(first));
      const SegmentView a = Must(pool.AllocateSegment(4 * kMiB, true));
      if (gap) Must(pool.FreeSegment(first));
      const SegmentView b = Must(pool.AllocateSegment(2 * kMiB, true));
      if (GetParam()) {
        EXPECT_EQ(b.data < a.data, gap);
      }
      const Registration registration = Must(Register(pool, nccl, true));
      EXPECT_THAT(nccl.Take(), ElementsAre("+4w", "+2w"));
    });
  }
}

TEST_P(RegistrationTest, IsUndoneBeforeEachUnmappingAndRedoneOnWaking) {
  OnTwo([](Pool& pool, Recorder& nccl) {
    const Tensor kept =
        Must(pool.GetOrCreateTensor({"x", DType::kInt8, {4 * kMiB}}));
    const Registration registration = Must(Register(pool, nccl, true));
    EXPECT_EQ(kept.imported(), !GetParam());
    void* first = Must(pool.AllocateSegment(6 * kMiB)).data;
    void* second = Must(pool.AllocateSegment(8 * kMiB)).data;
    Must(pool.FreeSegment(first));
    Must(pool.Sleep());
    EXPECT_THAT(nccl.Take(),
                ElementsAre("+4w", "+6w", "+8w", "-6", "-4", "-8"));
    EXPECT_TRUE(Fails(Register(pool, nccl, true), Code::kFailedPrecondition,
                      "is asleep"));
    Must(pool.FreeSegment(second));
    Must(pool.Wake());
    EXPECT_THAT(nccl.Take(), ElementsAre("+4w"));
    EXPECT_EQ(kept.imported(), !GetParam());
  });
}

TEST_P(RegistrationTest, ReaderOnOneRankKeepsImportedMemoryFromAllWindows) {
  if (!GetParam()) GTEST_SKIP() << "host memory needs no rehoming";
  OnTwo([](Pool& pool, Recorder& nccl) {
    Must(pool.GetOrCreateTensor({"x", DType::kInt8, {4 * kMiB}}));
    std::optional<Pool> reader;
    if (nccl.rank() == 1) reader = Open(1, {.read_only = true});
    const Registration registration = Must(Register(pool, nccl, true));
    Must(pool.AllocateSegment(6 * kMiB));
    EXPECT_THAT(nccl.Take(), ElementsAre("+6w"));
    const BufferReport report = registration.Report().at(0);
    EXPECT_EQ(report.kind, Kind::kUnregistered);
    EXPECT_THAT(report.reason, HasSubstr("on rank 1, pool '1' has readers"));
    reader.reset();
    Must(Register(pool, nccl, true));
    EXPECT_THAT(nccl.Take(), ElementsAre("+4w"));
  });
}

TEST_P(RegistrationTest, RanksThatDisagreeAllGetAnErrorAndCanGoOn) {
  OnTwo([](Pool& pool, Recorder& nccl) {
    const bool first = nccl.rank() == 0;
    EXPECT_TRUE(Fails(Register(pool, nccl, first), Code::kFailedPrecondition,
                      "rank 1 registers a new pool as plain"));
    const Registration registration = Must(Register(pool, nccl, true));
    EXPECT_TRUE(Fails(Register(pool, nccl, false), Code::kFailedPrecondition,
                      "as symmetric already"));
    EXPECT_TRUE(Fails(pool.AllocateSegment((first ? 2 : 4) * kMiB),
                      Code::kFailedPrecondition,
                      "rank 1 registers windows of [4] MiB"));
    EXPECT_THAT(registration.Report(), IsEmpty());
    void* segment = Must(pool.AllocateSegment(2 * kMiB)).data;
    if (first) Must(pool.FreeSegment(segment));
    EXPECT_TRUE(Fails(pool.AllocateSegment(4 * kMiB), Code::kFailedPrecondition,
                      "after 1 earlier ones"));
    if (!first) Must(pool.FreeSegment(segment));
    Must(pool.AllocateSegment(4 * kMiB));
    EXPECT_THAT(nccl.Take(), ElementsAre("+2w", "-2", "+4w"));
  });
}

TEST_P(RegistrationTest, NoFailureIsSwallowed) {
  OnTwo([](Pool& pool, Recorder& nccl) {
    Must(pool.AllocateSegment(2 * kMiB));
    Must(pool.AllocateSegment(4 * kMiB));
    nccl.refused_bytes = nccl.rank() == 1 ? 4 * kMiB : 0;
    EXPECT_TRUE(Fails(Register(pool, nccl, false), Code::kInternal, "refused"));
    EXPECT_EQ(nccl.Take().size(), nccl.rank() == 1 ? 2 : 4);
    nccl.refused_bytes = 6 * kMiB;
    Registration registration = Must(Register(pool, nccl, false));
    EXPECT_TRUE(
        Fails(pool.AllocateSegment(6 * kMiB), Code::kInternal, "refused"));
    Must(pool.Sleep());
    nccl.refused_bytes = 4 * kMiB;
    EXPECT_TRUE(Fails(pool.Wake(), Code::kInternal, "cannot register pool"));
    EXPECT_FALSE(pool.asleep());
    EXPECT_THAT(registration.Report().at(1).reason, HasSubstr("refused"));
    nccl.deregistering = absl::InternalError("it is stuck");
    EXPECT_TRUE(Fails(registration.End(), Code::kInternal, "stuck"));
  });
}

TEST_P(RegistrationTest, FailureToDeregisterComesOnceOrIsPrinted) {
  OnRanks(1, [](Communicator& group) {
    Recorder nccl(group);
    Pool pool = Open(0);
    std::optional registration = Must(Register(pool, nccl, false));
    nccl.deregistering = absl::InternalError("it is stuck");
    Must(pool.FreeSegment(Must(pool.AllocateSegment(2 * kMiB)).data));
    EXPECT_TRUE(Fails(Register(pool, nccl, false), Code::kInternal, "stuck"));
    Must(pool.AllocateSegment(2 * kMiB));
    testing::internal::CaptureStderr();
    registration.reset();
    EXPECT_THAT(testing::internal::GetCapturedStderr(),
                HasSubstr("gpumemd cannot deregister pool '0': it is stuck"));
  });
}

TEST_P(RegistrationTest, TwoGroupsOnOneNcclCommunicatorShareNoWindows) {
  OnRanks(2, [](Communicator& group) {
    Recorder nccl(group);
    Recorder again(group);
    again.comm = nccl.comm;
    Pool pool = Open(group.rank());
    Must(pool.AllocateSegment(2 * kMiB));
    const Registration first = Must(Register(pool, nccl, true));
    EXPECT_TRUE(Fails(Register(pool, again, true), Code::kFailedPrecondition,
                      "another group object"));
    Must(Must(Register(pool, again, false)).End());
    EXPECT_EQ(first.Report().at(0).kind, Kind::kWindow);
  });
}

TEST_P(RegistrationTest, FullQuotaOnOneRankFailsTheWindowOnAll) {
  OnTwo([](Pool& pool, Recorder& nccl) {
    const Registration registration = Must(Register(pool, nccl, true));
    const uint64_t bytes = (nccl.rank() == 1 ? 202 : 2) * kMiB;
    EXPECT_TRUE(
        Fails(pool.AllocateSegment(bytes), Code::kResourceExhausted, "quota"));
    Must(pool.AllocateSegment(4 * kMiB));
    EXPECT_THAT(nccl.Take(), ElementsAre("+4w"));
  });
}

TEST_P(RegistrationTest, SleepRefusedOnOneRankIsUndoneOnAll) {
  OnTwo([](Pool& pool, Recorder& nccl) {
    const Registration registration = Must(Register(pool, nccl, true));
    Must(pool.AllocateSegment(4 * kMiB));
    std::optional<Pool> reader;
    if (nccl.rank() == 1) reader = Open(1, {.read_only = true});
    EXPECT_THAT(
        pool.Sleep({.timeout = absl::Milliseconds(1)}).status().ToString(),
        HasSubstr("'1' stays awake"));
    EXPECT_FALSE(pool.asleep());
    // On a GPU, the reader keeps the memory from being rehomed until it leaves.
    reader.reset();
    Must(Register(pool, nccl, true));
    EXPECT_THAT(nccl.Take(), ElementsAre("+4w", "-4", "+4w"));
  });
}

TEST_P(RegistrationTest, PlainBuffersSleepOnOneRankOnlyWithoutNvls) {
  OnTwo([](Pool& pool, Recorder& nccl) {
    const Registration registration = Must(Register(pool, nccl, false));
    Must(pool.AllocateSegment(4 * kMiB));
    if (nccl.rank() == 0) {
      Must(pool.Sleep());
      Must(pool.Wake());
      EXPECT_THAT(nccl.Take(), ElementsAre("+4", "-4", "+4"));
    }
  });
}

TEST_P(RegistrationTest, PlainBuffersSleepOnAllRanksOrNoneIfOneHasNvls) {
  OnTwo([](Pool& pool, Recorder& nccl) {
    nccl.has_nvls = nccl.rank() == 1;
    const Registration registration = Must(Register(pool, nccl, false));
    Must(pool.AllocateSegment(4 * kMiB));
    Must(pool.Sleep());
    Must(pool.Wake());
    EXPECT_THAT(nccl.Take(), ElementsAre("+4", "-4", "+4"));
    // Rank 0 could sleep, and must not.
    std::optional<Pool> reader;
    if (nccl.rank() == 1) reader = Open(1, {.read_only = true});
    EXPECT_THAT(
        pool.Sleep({.timeout = absl::Milliseconds(1)}).status().ToString(),
        HasSubstr("'1' stays awake"));
    EXPECT_FALSE(pool.asleep());
  });
}

TEST_P(RegistrationTest, WakeThatDoesNotFitOnOneRankKeepsNoRankWaiting) {
  if (!GetParam()) GTEST_SKIP() << "host memory keeps its room while it sleeps";
  OnRanks(2, [](Communicator& group) {
    Recorder nccl(group);
    Pool pool = Open(group.rank());
    const auto meet = [&] { Must(group.collectives().AllGatherBytes("")); };
    const Registration registration = Must(Register(pool, nccl, true));
    Must(pool.AllocateSegment(40 * kMiB));
    Pool other = Open(2 + group.rank());
    // Of the tenant's 200 MiB, this leaves room for no pool, and then for one.
    for (const uint64_t taken : {180, 140}) {
      Must(pool.Sleep());
      void* filler = nullptr;
      if (group.rank() == 0) {
        filler = Must(other.AllocateSegment(taken * kMiB)).data;
      }
      meet();
      EXPECT_TRUE(Fails(pool.Wake(), Code::kResourceExhausted, "quota"));
      if (filler != nullptr) Must(other.FreeSegment(filler));
      meet();
      if (taken == 180) {
        Must(pool.Wake());
      } else if (pool.asleep()) {
        EXPECT_TRUE(
            Fails(pool.Wake(), Code::kFailedPrecondition, "woke earlier"));
      }
      Must(Register(pool, nccl, true));
      EXPECT_EQ(registration.Report().at(0).kind, Kind::kWindow);
    }
  });
}

TEST_P(RegistrationTest, WakeThatCannotRehomeFailsAndTheNextRegisters) {
  if (!GetParam()) GTEST_SKIP() << "host memory needs no rehoming";
  OnTwo([](Pool& pool, Recorder& nccl) {
    const Registration registration = Must(Register(pool, nccl, true));
    Must(pool.AllocateSegment(4 * kMiB));
    Must(pool.Sleep());
    std::optional<Pool> reader;
    if (nccl.rank() == 1) reader = Open(1, {.read_only = true});
    EXPECT_TRUE(Fails(pool.Wake(), Code::kFailedPrecondition,
                      reader ? "has readers" : "rank 1: the pool could not"));
    reader.reset();
    Must(pool.Sleep());
    Must(pool.Wake());
    EXPECT_THAT(nccl.Take(), ElementsAre("+4w", "-4", "+4w"));
  });
}

TEST_P(RegistrationTest, DeclinedWindowIsReportedAndClosingEndsAll) {
  OnTwo([](Pool& pool, Recorder& nccl) {
    nccl.declines_windows = true;
    const Registration registration = Must(Register(pool, nccl, true));
    Must(pool.AllocateSegment(2 * kMiB));
    EXPECT_EQ(registration.Report().at(0).kind, Kind::kPlain);
    EXPECT_THAT(registration.Report()[0].reason, HasSubstr("declined"));
    nccl.Shut();
    Must(pool.AllocateSegment(4 * kMiB));
    EXPECT_THAT(nccl.Take(), ElementsAre("+2", "-2"));
    EXPECT_THAT(registration.Report(), IsEmpty());
  });
}

TEST_P(RegistrationTest, PluggableAllocatorKeepsItsPoolUntilTheLastFree) {
  PluggableAllocator* allocator = Must(PluggableAllocator::Claim({}));
  const PluggableAllocator::Hooks hooks = allocator->hooks();
  const int ordinal = device().ordinal();
  void* block = hooks.allocate(4 * kMiB, ordinal, nullptr);
  EXPECT_EQ(hooks.allocate(202 * kMiB, ordinal, nullptr), nullptr);
  EXPECT_THAT(allocator->counters().last_failure, HasSubstr("quota"));
  const std::string name = Must(allocator->PoolOn(ordinal)).name();
  const auto find = [&] {
    return Must(Client::Connect())
        .OpenPool(name, device(), {.read_only = true})
        .status();
  };
  allocator->Release();
  EXPECT_OK(find());
  hooks.free(block, 4 * kMiB, ordinal, nullptr);
  EXPECT_EQ(find().code(), Code::kNotFound);
  EXPECT_THROW(hooks.allocate(1, ordinal, nullptr), std::runtime_error);
}

TEST_P(RegistrationTest, CachingAllocatorReusesBlocksAndThrowsWhenFull) {
  PluggableAllocator* allocator =
      Must(PluggableAllocator::Claim({.caching = true}));
  const PluggableAllocator::Hooks hooks = allocator->hooks();
  const int ordinal = device().ordinal();
  for (int i = 0; i < 3; ++i) {
    hooks.free(hooks.allocate(1000, ordinal, nullptr), 1000, ordinal, nullptr);
  }
  EXPECT_EQ(allocator->counters().reserved_bytes, 2 * kMiB);
  EXPECT_EQ(allocator->counters().peak_allocated_bytes, 1000);
  hooks.empty_cache();
  EXPECT_EQ(allocator->counters().reserved_bytes, 0);
  EXPECT_THROW(hooks.allocate(202 * kMiB, ordinal, nullptr),
               std::runtime_error);
  allocator->Release();
}

ON_HOST_AND_GPU(RegistrationTest);

}  // namespace
}  // namespace gpumemd
