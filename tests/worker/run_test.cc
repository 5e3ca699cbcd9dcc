#include "gpumemd/run.h"

#include <chrono>
#include <csignal>
#include <future>
#include <latch>
#include <mutex>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "client/memory/listing.h"
#include "client/worker/resume/job_pool.h"
#include "client/worker/resume/transactor.h"
#include "tests/worker/aborted_group.h"
#include "tests/worker/dying_backend.h"
#include "tests/worker/ranks_in_threads.h"

namespace gpumemd {
namespace {

constexpr int64_t kSize = 3 * 2048 + 8;
constexpr auto kPrecondition = absl::StatusCode::kFailedPrecondition;

RunSpec Job() {
  return {.weights = {{"a", DType::kFloat32, {kSize}},
                      {"b", DType::kBFloat16, {kSize}}},
          .buffers = {{"count", DType::kInt64, {}}},
          .optimizers = {{Rule::kAdam, {{.weight = 0}}},
                         {Rule::kLamb,
                          {{.weight = 1, .master = MasterKind::kFollowing}}}},
          .settings = {{"the learning rate", "0.1"}}};
}

class RunTest : public DeviceTest {
 protected:
  gpumemd::Run Resume(const std::string& name, const RunOptions& options = {}) {
    gpumemd::Run run =
        Must(gpumemd::Run::Resume(client(), name, device(), Job(), options));
    if (!run.recovery().resumed) Must(run.Begin("after 0"));
    return run;
  }

  // All that step number `step` does before its commit. The second prunes.
  void Stage(FusedOptimizer a, FusedOptimizer b, const Tensor& count,
             int64_t step, bool outside_the_pool = false) {
    std::vector<float> wide(kSize);
    std::vector<uint16_t> narrow(kSize);
    for (int64_t i = 0; i < kSize; ++i) {
      wide[i] = static_cast<float>((i * 7 + step * i) % 13) - 6;
      narrow[i] = kernels::BFloat16::Narrow(wide[i]);
    }
    const std::lock_guard lock(placing_);
    const void* gradients[] = {a.parameters()[0].gradient,
                               b.parameters()[0].gradient};
    if (outside_the_pool) {
      gradients[0] = Place(wide);
      gradients[1] = Place(narrow);
    } else {
      Write(a.parameters()[0].gradient, wide);
      Write(b.parameters()[0].gradient, narrow);
    }
    Write<int64_t>(count.data(), {step + 1});
    const GroupOptions options = {.learning_rate = 0.1};
    Must(a.Step({.groups = {&options, 1},
                 .gradients = {gradients, 1},
                 .max_grad_norm = 1}));
    Must(b.Step({.groups = {&options, 1}, .gradients = {gradients + 1, 1}}));
    if (step % 8 != 1) return;
    const uint8_t bits = step == 1 ? 0b01101001 : 0b00001111;
    Must(a.SetMask(0, Place(std::vector<uint8_t>(kSize / 8, bits))));
  }

  absl::Status Step(gpumemd::Run& run) {
    Stage(run.optimizer(0), run.optimizer(1), run.buffer(0),
          static_cast<int64_t>(run.step()));
    return run.Commit(absl::StrCat("after ", run.step() + 1));
  }

  void TrainUntil(gpumemd::Run& run, uint64_t step) {
    while (run.step() < step) Must(Step(run));
  }

  // A hash of all the state that the job has on its device.
  size_t State(const gpumemd::Run& run) {
    std::string all;
    for (const Tensor& tensor : Must(run.pool().ListTensors())) {
      const std::string& name = tensor.spec().name;
      if (name.starts_with("run/") || name.starts_with("gradients/")) continue;
      all += AsBytes<char>(Read<char>(tensor.data(), tensor.bytes()));
    }
    return std::hash<std::string>()(all);
  }

  // The state of an unbroken run after each number of steps.
  std::vector<size_t> Unbroken(uint64_t steps) {
    gpumemd::Run run = Resume("unbroken");
    std::vector<size_t> states;
    for (uint64_t step = 0; step <= steps; ++step) {
      TrainUntil(run, step);
      states.push_back(State(run));
    }
    return states;
  }

  // The protocol of a job that exists, on back ends that stop after `calls`.
  std::unique_ptr<Transactor> Doomed(const std::string& name, int& calls,
                                     Communicator* group = nullptr) {
    Pool pool = Must(client().OpenPool(name, device(), {.durable = true}));
    RunLayout layout = Must(MapRun(pool, Job()));
    auto backends = Must(Transactor::Backends::Create(device(), 2));
    for (auto* backend :
         {&backends.run, &backends.optimizers[0], &backends.optimizers[1]}) {
      *backend = std::make_unique<DyingBackend>(std::move(*backend), calls);
    }
    auto transactor = Must(Transactor::Create(pool, std::move(layout),
                                              std::move(backends), nullptr));
    Must(transactor->Join(Ranks(group), nullptr));
    return transactor;
  }

  // Whether the commit of step 1 got through within `calls`.
  bool CommitAndDie(const std::string& name, int calls,
                    Communicator* group = nullptr) {
    int left = 1000;
    const auto doomed = Doomed(name, left, group);
    Stage(FusedOptimizer(doomed->optimizer(0)),
          FusedOptimizer(doomed->optimizer(1)), doomed->layout().buffers[0], 1);
    left = calls;
    return doomed->Commit(3, "after 2", nullptr).ok();
  }

  // Whether a recovery got through within `calls`.
  bool RecoverAndDie(const std::string& name, int calls) {
    int left = 1000;
    const auto doomed = Doomed(name, left);
    const Control found = Read<Control>(doomed->layout().control, 1)[0];
    const Record record =
        Must(ReadRecord(*Must(Backend::Create(device())), Job(), found.decided,
                        doomed->layout().records[found.decided % 2], nullptr));
    left = calls;
    return doomed->Recover(found, record, nullptr).ok();
  }

  std::mutex placing_;  // Ranks may be threads.
};
ON_HOST_AND_GPU(RunTest);

TEST_P(RunTest, ADeathBetweenAnyTwoLaunchesLeavesAWholeStep) {
  const std::vector<size_t> expected = Unbroken(3);
  std::vector<int> found_at(3);
  for (int calls = 0, whole = 0; whole == 0; ++calls) {
    SCOPED_TRACE(absl::StrCat("dying after ", calls, " calls"));
    Must(Step(*std::make_unique<gpumemd::Run>(Resume("job"))));
    whole = CommitAndDie("job", calls) ? 1 : 0;
    // Each successor dies a little later in its recovery than the last.
    for (int more = 0; !RecoverAndDie("job", more);) ++more;

    gpumemd::Run run = Resume("job");
    ++found_at.at(run.step());
    EXPECT_EQ(run.recovery().state, absl::StrCat("after ", run.step()));
    EXPECT_EQ(State(run), expected[run.step()]);
    TrainUntil(run, 3);
    EXPECT_EQ(State(run), expected[3]);
    Must(run.Finish());
  }
  EXPECT_GT(found_at[1], 5);
  EXPECT_GT(found_at[2], 3);
}

// A kill inside the update, staged by hand: tile 0 is done, tile 1 is logged
// and half written, and the others are untouched.
TEST_P(RunTest, ATornTileIsRewrittenFromTheLog) {
  const std::vector<size_t> expected = Unbroken(1);
  gpumemd::Run first = Resume("job");
  TrainUntil(first, 1);
  const Parameter a = first.optimizer(0).parameters()[0];
  Pool pool = first.pool();
  auto* control =
      static_cast<Control*>(Must(pool.FindTensor("run/control")).data());
  auto* writer = static_cast<kernels::LogWriter*>(
                     Must(pool.FindTensor("run/log")).data()) +
                 7;
  constexpr size_t kTile = kernels::kTileElements;
  const std::pair<float*, float*> columns[] = {
      {static_cast<float*>(a.weight), writer->slots[1].weight},
      {static_cast<float*>(a.first_moment.data), writer->slots[1].first_moment},
      {static_cast<float*>(a.second_moment.data),
       writer->slots[1].second_moment}};
  for (const auto& [in_place, logged] : columns) {
    Write(logged, Read<float>(in_place + kTile, kTile));
    Write(in_place + kTile + 100, std::vector<float>(kSize - kTile - 100));
  }
  Write<uint64_t>(&writer->cursor, {kernels::LogCursor(0, 1, 1)});
  Write<uint8_t>(Must(pool.FindTensor("run/done/0")).data(), {1, 0, 0, 0});
  Write<uint64_t>(&control->committed, {1});
  ASSERT_NE(State(first), expected[1]);
  Must(first.Close());

  const gpumemd::Run second = Resume("job");
  EXPECT_TRUE(second.recovery().repaired);
  EXPECT_EQ(State(second), expected[1]);
  EXPECT_EQ(Read<float>(a.gradient, kSize), std::vector<float>(kSize));
}

TEST_P(RunTest, AFirstStartThatWasCutShortStartsOverWithAnySpec) {
  RunSpec other = Job();
  other.weights[0].shape = {4};
  Must(gpumemd::Run::Resume(client(), "job", device(), other));
  EXPECT_FALSE(Resume("job").recovery().resumed);
  EXPECT_TRUE(Fails(gpumemd::Run::Resume(client(), "job", device(), other),
                    kPrecondition, "weight a was float32 [6152] and is now"));
  EXPECT_TRUE(Resume("job").recovery().resumed);
}

TEST_P(RunTest, MisuseThatWouldLoseAnUpdateIsRefused) {
  gpumemd::Run run =
      Must(gpumemd::Run::Resume(client(), "job", device(), Job()));
  EXPECT_TRUE(Fails(run.Commit(), kPrecondition, "call Begin"));
  Must(run.Begin());
  EXPECT_TRUE(Fails(run.Begin(), kPrecondition, "begun already"));
  FusedOptimizer adam = run.optimizer(0);
  const GroupOptions options;
  const StepInput input = {.groups = {&options, 1}};
  Must(adam.Step(input));
  EXPECT_TRUE(Fails(adam.Step(input), kPrecondition, "not committed"));
  EXPECT_TRUE(Fails(run.ClearGradients(), kPrecondition, "staged"));
  EXPECT_TRUE(Fails(run.Close(), kPrecondition, "would be lost"));
  Must(run.Commit());
  Must(run.Close());
  EXPECT_TRUE(Fails(adam.Step(input), kPrecondition, "run has ended"));
  EXPECT_TRUE(Fails(run.Commit(), kPrecondition, "run has ended"));
}

TEST_P(RunTest, AJobThatDoesNotFitLeavesNoPool) {
  RunSpec huge = Job();
  huge.weights[0].shape = {int64_t{1} << 36};
  EXPECT_EQ(
      gpumemd::Run::Resume(client(), "job", device(), huge).status().code(),
      absl::StatusCode::kResourceExhausted);
  EXPECT_TRUE(absl::IsNotFound(
      client().OpenPool("job", device(), {.read_only = true}).status()));
}

// Rank 1's group is aborted during a vote, and its stream goes on to later
// commits, whose gradients are wrong.
TEST_P(RunTest, NothingQueuedBehindAnAbortedVoteReachesThePool) {
  const std::vector<size_t> expected = Unbroken(2);
  const auto on_both = [&](const auto& body) {
    std::latch done(2);
    OnRanks(2, [&](Communicator& real) {
      auto owned = std::make_unique<AbortedGroup>(real);
      AbortedGroup& faults = *owned;
      Communicator group = Must(Communicator::Wrap(device(), std::move(owned)));
      body(group, faults);
      done.arrive_and_wait();
    });
  };
  for (const int heard : {0, 1}) {
    SCOPED_TRACE(absl::StrCat("rank 1 hears ", heard, " of two rounds"));
    on_both([&](Communicator& group, AbortedGroup&) {
      gpumemd::Run run = Resume("job", {.fresh = true, .group = &group});
      TrainUntil(run, 1);
    });
    on_both([&](Communicator& group, AbortedGroup& faults) {
      int calls = 1000;
      const auto run = Doomed(RankPoolName("job", group.rank()), calls, &group);
      const bool aborted = group.rank() == 1;
      if (aborted) faults.Abort(heard, /*sent=*/2);
      for (uint64_t sequence = 3; sequence < (aborted ? 6 : 4); ++sequence) {
        const bool right = sequence == 3 && (heard == 1 || !aborted);
        Stage(FusedOptimizer(run->optimizer(0)),
              FusedOptimizer(run->optimizer(1)), run->layout().buffers[0],
              right ? 1 : 9, /*outside_the_pool=*/true);
        run->Commit(sequence, right ? "after 2" : "wrong", nullptr)
            .IgnoreError();
      }
      EXPECT_EQ(absl::IsUnavailable(run->Synchronize(nullptr)),
                aborted || heard == 0);
    });
    on_both([&](Communicator& group, AbortedGroup&) {
      const gpumemd::Run run = Resume("job", {.group = &group});
      EXPECT_EQ(run.recovery().state, absl::StrCat("after ", 1 + heard));
      EXPECT_EQ(run.recovery().repaired, heard == 1 && group.rank() == 1);
      EXPECT_EQ(State(run), expected[1 + heard]);
    });
  }
}

TEST_P(RunTest, NoCommitIsAppliedOncePoisoned) {
  const std::vector<size_t> expected = Unbroken(1);
  for (const bool poisons : {true, false}) {
    std::latch ready(2);
    std::latch done(2);
    OnRanks(2, [&](Communicator& real) {
      Communicator group = Must(
          Communicator::Wrap(device(), std::make_unique<AbortedGroup>(real)));
      gpumemd::Run run = Resume("job", {.group = &group});
      EXPECT_EQ(run.step(), poisons ? 0 : 1);
      PoisonRuns(Device::Gpu(9));
      TrainUntil(run, 1);
      EXPECT_EQ(State(run), expected[1]);
      ready.arrive_and_wait();
      if (poisons) {
        PoisonRuns(device());
        EXPECT_TRUE(absl::IsUnavailable(Step(run)));
      }
      done.arrive_and_wait();
    });
  }
}

TEST(CommitToRecoverTest, TellsLostPoolsFromAJobThatWasFinishing) {
  const Control live = {.prepared = 5,
                        .decided = 5,
                        .committed = 5,
                        .attached_at = 1,
                        .job = 7,
                        .ranks = 2};
  Control finishing = live;
  finishing.attached_at = kFinishing;
  Control stranger = live;
  stranger.job = 8;
  const auto recover = [](std::vector<Control> ranks) {
    return CommitToRecover(ranks);
  };
  EXPECT_EQ(Must(recover({finishing, {}})), 0);
  EXPECT_EQ(Must(recover({finishing, live})), 5);
  constexpr auto kLost = absl::StatusCode::kDataLoss;
  EXPECT_TRUE(Fails(recover({live, {}}), kLost, "rank 1 has no state"));
  EXPECT_TRUE(Fails(recover({live, stranger}), kLost, "two different jobs"));
  EXPECT_TRUE(Fails(recover({live}), kLost, "was 2 and is now 1"));
}

// Ranks are threads here, which only Gloo allows. The demo's test covers NCCL.
class RanksTest : public RunTest {
 protected:
  static std::string Name(const Communicator& group) {
    return RankPoolName("job", group.rank());
  }

  void BothTrainUntil(uint64_t step, bool fresh) {
    std::latch done(2);
    OnRanks(2, [&](Communicator& group) {
      gpumemd::Run run = Resume("job", {.fresh = fresh, .group = &group});
      TrainUntil(run, step);
      done.arrive_and_wait();
    });
  }
};
INSTANTIATE_TEST_SUITE_P(OnHost, RanksTest, ::testing::Values(false));

TEST_P(RanksTest, AllComeBackAtOneStepWhereverOneDied) {
  const std::vector<size_t> expected = Unbroken(2);
  bool followed_a_peer = false;
  for (int calls = 0, whole = 0; whole == 0; ++calls) {
    SCOPED_TRACE(absl::StrCat("rank 1 dying after ", calls, " calls"));
    BothTrainUntil(1, /*fresh=*/true);
    OnRanks(2, [&](Communicator& group) {
      if (group.rank() == 0) {
        CommitAndDie(Name(group), 1000, &group);
      } else {
        whole = CommitAndDie(Name(group), calls, &group) ? 1 : 0;
      }
    });
    Pool pool =
        Must(client().OpenPool("job.rank1", device(), {.durable = true}));
    const Control left =
        Read<Control>(Must(pool.FindTensor("run/control")).data(), 1)[0];
    uint64_t steps[2] = {};
    std::latch done(2);
    OnRanks(2, [&](Communicator& group) {
      const gpumemd::Run run = Resume("job", {.group = &group});
      steps[group.rank()] = run.step();
      EXPECT_EQ(State(run), expected.at(run.step()));
      done.arrive_and_wait();
    });
    EXPECT_EQ(steps[0], steps[1]);
    followed_a_peer |= left.decided == 2 && steps[1] == 2;
  }
  EXPECT_TRUE(followed_a_peer);
}

TEST_P(RanksTest, ARankWithoutItsPoolFailsThemAll) {
  BothTrainUntil(2, /*fresh=*/false);
  Must(Must(client().OpenPool("job.rank1", device(), {.durable = true}))
           .Delete());
  std::latch done(2);
  OnRanks(2, [&](Communicator& group) {
    EXPECT_TRUE(Fails(gpumemd::Run::Resume(client(), "job", device(), Job(),
                                           {.group = &group}),
                      absl::StatusCode::kDataLoss,
                      "rank 1 has no state where another has step 2"));
    done.arrive_and_wait();
  });
}

TEST_P(RanksTest, WaitingInFinishForARankThatDiesGivesNothingUp) {
  BothTrainUntil(2, /*fresh=*/false);
  OnRanks(2, [&](Communicator& group) {
    gpumemd::Run run = Resume("job", {.group = &group});
    if (group.rank() == 1) {
      EXPECT_FALSE(run.Finish().ok());
      return;
    }
    Must(run.pool().Delete());
    group.Abort();
  });
  std::latch done(2);
  OnRanks(2, [&](Communicator& group) {
    EXPECT_TRUE(Fails(gpumemd::Run::Resume(client(), "job", device(), Job(),
                                           {.group = &group}),
                      absl::StatusCode::kDataLoss, "rank 0 has no state"));
    done.arrive_and_wait();
  });
}

// Two nodes, each with a daemon.
class NodesTest : public RunTest {
 protected:
  // Runs rank r on `nodes[r]`, and returns what rank 0 got.
  absl::Status OnNodes(const std::vector<int>& nodes, bool fresh,
                       const std::function<void(gpumemd::Run&)>& body) {
    absl::Status outcomes[3];
    std::latch done(std::ssize(nodes));
    OnRanks(static_cast<int>(nodes.size()), [&](Communicator& group) {
      auto run =
          gpumemd::Run::Resume(clients_[nodes[group.rank()]], "job", device(),
                               Job(), {.fresh = fresh, .group = &group});
      outcomes[group.rank()] = run.status();
      if (run.ok()) body(*run);
      done.arrive_and_wait();
    });
    EXPECT_EQ(outcomes[0], outcomes[nodes.size() - 1]);
    return outcomes[0];
  }

  void TrainOn(const std::vector<int>& nodes, bool fresh = false) {
    Must(OnNodes(nodes, fresh, [&](gpumemd::Run& run) {
      Must(run.Begin());
      TrainUntil(run, 3);
    }));
  }

  std::vector<std::string> PoolsOn(int node) {
    const Pool held = Must(clients_[node].OpenPool("held", device()));
    std::vector<std::string> names;
    for (const ListedPool& pool :
         Must(ListPools(clients_[node], "job", "job"))) {
      names.push_back(pool.name);
    }
    return names;
  }

  TestDaemon daemons_[2];
  Client clients_[2] = {Must(Client::Connect({daemons_[0].directory()})),
                        Must(Client::Connect({daemons_[1].directory()}))};
};
INSTANTIATE_TEST_SUITE_P(OnHost, NodesTest, ::testing::Values(false));

using Names = std::vector<std::string>;

TEST_P(NodesTest, RanksThatSwapNodesDoNotStartOverInSilence) {
  TrainOn({0, 1});
  EXPECT_TRUE(Fails(OnNodes({1, 0}, /*fresh=*/false, [](auto&) {}),
                    absl::StatusCode::kDataLoss,
                    "keeps the state of rank 1 in the pool 'job.rank1', and "
                    "that rank now runs on another node"));
  Must(OnNodes({0, 1}, /*fresh=*/false,
               [](gpumemd::Run& run) { EXPECT_EQ(run.step(), 3); }));
  TrainOn({1, 0}, /*fresh=*/true);
  EXPECT_EQ(PoolsOn(0), Names{"job.rank1"});
  EXPECT_EQ(PoolsOn(1), Names{"job"});
}

TEST_P(NodesTest, PoolsThatNeverHadAStepBlockNothing) {
  Must(OnNodes({0, 1, 1}, /*fresh=*/false, [](auto&) {}));
  TrainOn({1, 0});
  EXPECT_EQ(PoolsOn(1), Names{"job"});
}

TEST_P(NodesTest, AStrayWithAWriterStaysUntilFinishAndAStrangerForGood) {
  TrainOn({0, 0, 0});
  const PoolOptions labelled = {.durable = true,
                                .labels = {{"job", "job"}, {"rank", "4"}}};
  Must(clients_[0].OpenPool("logs", device(), labelled));
  {
    const Pool writer = Must(clients_[0].OpenPool("job.rank2", device()));
    TrainOn({0, 0}, /*fresh=*/true);
  }
  EXPECT_EQ(PoolsOn(0).size(), 4);
  Must(OnNodes({0, 0}, /*fresh=*/false,
               [](gpumemd::Run& run) { Must(run.Finish()); }));
  EXPECT_EQ(PoolsOn(0), Names{"logs"});
}

TEST_P(NodesTest, ACommitDoesNotWaitForADaemonThatIsSilent) {
  TestDaemon& daemon = daemons_[0];
  gpumemd::Run run =
      Must(gpumemd::Run::Resume(clients_[0], "job", device(), Job()));
  Must(run.Begin());
  Pool reader =
      Must(clients_[0].OpenPool("job", device(), {.read_only = true}));
  const auto trains_while_stopped = [&] {
    kill(daemon.pid(), SIGSTOP);
    auto training = std::async(std::launch::async,
                               [&] { TrainUntil(run, run.step() + 3); });
    const auto outcome = training.wait_for(std::chrono::seconds(30));
    kill(daemon.pid(), SIGCONT);
    return outcome == std::future_status::ready;
  };
  daemon.Kill();
  Must(daemon.Start());
  EXPECT_TRUE(trains_while_stopped()) << "in the handshake";
  Must(reader.PauseWriter(absl::Minutes(1)));
  EXPECT_TRUE(trains_while_stopped()) << "after a reader has asked";
}

}  // namespace
}  // namespace gpumemd
