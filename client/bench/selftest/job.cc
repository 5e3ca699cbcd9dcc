// A data-parallel job under gpumemd::Run is killed twice: after a commit, which
// leaves its live copy usable, and inside a step, which does not.
//
// It runs SGD on small whole gradients, whose sums are exact in any order. The
// rate and the momentum are powers of two, so their products are exact too, and
// a plain loop on the CPU must give the same bits.

#include <array>
#include <bit>
#include <optional>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/bench/selftest/checks.h"
#include "client/bench/selftest/data.h"
#include "gpumemd/fused_optimizer.h"
#include "gpumemd/run.h"
#include "platform/status_macros.h"
#include "platform/text.h"
#include "proto/job_status.h"

namespace gpumemd::selftest {
namespace {

constexpr float kRate = 0.25;
constexpr float kMomentum = 0.5;
constexpr uint64_t kCopyEvery = 4;

// One start of the job.
struct Life {
  const char* subject;
  // What it must come back from, and the steps that this may have.
  RunSource source;
  uint64_t first_from;
  uint64_t last_from;
  uint64_t until;
  enum { kKilledAfterCommit, kKilledInsideStep, kFinishes } end;
};

// Every rank has a host copy of this step, whatever the background has done.
constexpr uint64_t kProtectedStep = 12;
constexpr auto kLives = std::to_array<Life>({
    {"start", RunSource::kNone, 0, 0, 7, Life::kKilledAfterCommit},
    {"SIGKILL after a commit", RunSource::kLive, 7, 7, 15,
     Life::kKilledInsideStep},
    {"SIGKILL inside a step", RunSource::kHostCopy, kProtectedStep, 15, 24,
     Life::kFinishes},
});

std::string DescribeStart(RunSource source, uint64_t step) {
  constexpr std::array kSources = {"nothing", "the live copy", "a host copy",
                                   "a snapshot"};
  return absl::StrCat("began at step ", step, " from ",
                      kSources.at(static_cast<size_t>(source)));
}

int Gradient(int rank, uint64_t step, uint64_t i) {
  const uint64_t place = i % bench::kPeriod;
  return static_cast<int>((place * (step + 3) + uint64_t{17} * rank) % 61) + 1;
}

// The tensors of the job's table.
enum Part { kWeight, kFirstMoment, kStepCount };

// The bits of a part after so many steps, worked out with none of the library.
bench::Pattern Reference(Part part, int ranks, uint64_t steps) {
  return [=](uint64_t i) {
    auto weight = static_cast<float>(i % bench::kPeriod) / 7;
    float moment = 0;
    for (uint64_t step = 0; step < steps; ++step) {
      int sum = 0;
      for (int rank = 0; rank < ranks; ++rank) sum += Gradient(rank, step, i);
      moment = kMomentum * moment + static_cast<float>(sum);
      weight -= kRate * moment;
    }
    return std::bit_cast<int>(part == kWeight ? weight : moment);
  };
}

std::string JobName(const Settings& settings) {
  return settings.prefix + "job";
}

std::vector<DurablePool> PoolsOfRank(const Settings& settings, int rank,
                                     Device device) {
  std::string name = JobName(settings);
  if (rank != 0) absl::StrAppend(&name, ".rank", rank);
  return {{name, device}, {name + "." + kCopiesPart, Device::Host()}};
}

// Cleaning up takes a pool that it does not find for one that is gone. So the
// names that it will use must be those of the running job.
absl::Status ConfirmPoolNames(Member& member) {
  for (const DurablePool& pool :
       PoolsOfRank(member.settings, member.rank, member.device)) {
    if (PoolExists(member.client, pool.name)) continue;
    return absl::InternalError(
        absl::StrCat("the job has no pool ", Quote(pool.name),
                     ", so cleaning up would miss its pools; install "
                     "gpumemd-bench and libgpumemd of one version"));
  }
  return absl::OkStatus();
}

StateTable DescribeJob(const TensorSpec& words) {
  StateTable table;
  table.tensors = {{.spec = {"weights/w", DType::kFloat32, words.shape}},
                   {.spec = {"exp_avg/w", DType::kFloat32, words.shape},
                    .role = StateRole::kOptimizerState},
                   {.spec = {"step_counts/w", DType::kInt64},
                    .role = StateRole::kOptimizerState}};
  return table;
}

// One rank in one life.
class Trainer {
 public:
  Trainer(Communicator& group, Run& run, Tensor gradient)
      : group_(group), run_(run), gradient_(std::move(gradient)) {}

  absl::Status Live(const Life& life) {
    const RunSource source =
        run_.recovery().resumed ? run_.recovery().source : RunSource::kNone;
    // A job that started over would reach the same bits.
    if (source != life.source || run_.step() < life.first_from ||
        run_.step() > life.last_from) {
      const std::string& lost = run_.recovery().lost;
      return absl::DataLossError(absl::StrCat(
          "it ", DescribeStart(source, run_.step()), ", where a sound job ",
          DescribeStart(life.source, life.first_from), lost.empty() ? "" : ": ",
          lost));
    }
    ASSIGN_OR_RETURN(FusedOptimizer optimizer, CreateOptimizer());
    if (source == RunSource::kNone) RETURN_IF_ERROR(Begin());
    RETURN_IF_ERROR(Verify());
    while (run_.step() < life.until) {
      RETURN_IF_ERROR(Update(optimizer));
      RETURN_IF_ERROR(run_.Commit());
      if (run_.step() == kProtectedStep) RETURN_IF_ERROR(run_.Protect());
    }
    RETURN_IF_ERROR(run_.Progress(/*wait=*/true).status());
    RETURN_IF_ERROR(Verify());
    if (life.end == Life::kKilledInsideStep) RETURN_IF_ERROR(Update(optimizer));
    RETURN_IF_ERROR(group_.Barrier());
    return life.end == Life::kFinishes ? run_.Finish() : absl::OkStatus();
  }

 private:
  absl::StatusOr<FusedOptimizer> CreateOptimizer() const {
    const Parameter parameter = {
        .size = WordsOf(gradient_).count,
        .weight = run_.tensor(kWeight).data(),
        .gradient = gradient_.data(),
        .first_moment = {run_.tensor(kFirstMoment).data()},
        .step_count = static_cast<int64_t*>(run_.tensor(kStepCount).data())};
    return FusedOptimizer::Create(group_.device(), Rule::kSgd, {&parameter, 1});
  }

  absl::Status Begin() {
    RETURN_IF_ERROR(group_.Synchronize());
    for (const Part part : {kWeight, kFirstMoment}) {
      RETURN_IF_ERROR(
          WordsOf(run_.tensor(part)).Fill(Reference(part, group_.size(), 0)));
    }
    RETURN_IF_ERROR(
        WordsOf(run_.tensor(kStepCount)).Fill([](uint64_t) { return 0; }));
    return run_.Begin();
  }

  absl::Status Update(FusedOptimizer& optimizer) {
    bench::Buffer gradient = WordsOf(gradient_);
    gradient.dtype = DType::kFloat32;
    // The last update may still be reading the gradient.
    RETURN_IF_ERROR(group_.Synchronize());
    RETURN_IF_ERROR(gradient.Fill(
        [&](uint64_t i) { return Gradient(group_.rank(), run_.step(), i); }));
    RETURN_IF_ERROR(
        group_.AllReduce(gradient.data, gradient.count, DType::kFloat32));
    RETURN_IF_ERROR(run_.BeforeUpdate());
    const GroupOptions sgd = {.learning_rate = kRate, .beta1 = kMomentum};
    return optimizer.Step({.groups = {&sgd, 1}});
  }

  absl::Status Verify() {
    RETURN_IF_ERROR(group_.Synchronize());
    for (const Part part : {kWeight, kFirstMoment}) {
      RETURN_IF_ERROR(
          Expect(run_.tensor(part), Reference(part, group_.size(), run_.step()),
                 absl::StrCat(part == kWeight ? "the weights" : "the momentum",
                              " at step ", run_.step())));
    }
    return absl::OkStatus();
  }

  Communicator& group_;
  Run& run_;
  Tensor gradient_;
};

// Takes one request, with the index of a life, and answers its first step.
class JobTask final : public Task {
 public:
  absl::StatusOr<Json> Answer(Member& member, const Json& request) override {
    const Settings& settings = member.settings;
    // With its two host copies, a rank then needs less than two buffers.
    const TensorSpec words = WordsSpec("gradient", settings.bytes / 4);
    ASSIGN_OR_RETURN(Communicator joined, member.Join());
    Communicator& group = group_.emplace(std::move(joined));
    ASSIGN_OR_RETURN(
        Pool scratch,
        member.client.OpenPool(
            absl::StrCat(settings.prefix, "gradient-", RandomToken()),
            member.device, {.adopt = true, .room_ahead = 0}));
    ASSIGN_OR_RETURN(const Tensor gradient, scratch.GetOrCreateTensor(words));
    ASSIGN_OR_RETURN(Run resumed, Run::Resume(member.client, JobName(settings),
                                              member.device, DescribeJob(words),
                                              {.group = &group,
                                               .copy_every = kCopyEvery,
                                               .ttl = settings.Ttl()}));
    Run& run = run_.emplace(std::move(resumed));
    if (!run.recovery().resumed) RETURN_IF_ERROR(ConfirmPoolNames(member));
    const uint64_t first_step = run.step();
    Trainer& trainer = trainer_.emplace(group, run, gradient);
    RETURN_IF_ERROR(trainer.Live(kLives.at(request.get<size_t>())));
    return Json(first_step);
  }

 private:
  // The process is killed with all of these open.
  std::optional<Communicator> group_;
  std::optional<Run> run_;
  std::optional<Trainer> trainer_;
};

}  // namespace

std::unique_ptr<Task> MakeJobTask() { return std::make_unique<JobTask>(); }

std::vector<DurablePool> LeftByJob(const Plan& plan) {
  std::vector<DurablePool> pools;
  for (int rank = 0; rank < plan.ranks; ++rank) {
    for (DurablePool& pool :
         PoolsOfRank(plan.settings, rank, plan.DeviceOf(rank))) {
      pools.push_back(std::move(pool));
    }
  }
  return pools;
}

void CheckJob(const Plan& plan, Report& report) {
  Crew crew(kJob, plan);
  bool failed = false;
  for (size_t index = 0; index < kLives.size(); ++index) {
    const Life& life = kLives[index];
    const Check check = {kJob, life.subject};
    if (failed) {
      report.Skip(check, "the job did not get this far");
      continue;
    }
    const absl::StatusOr<std::vector<Json>> starts = crew.AskAll(index);
    crew.Kill();
    failed = !starts.ok();
    if (failed) {
      report.Fail(check, starts.status());
      continue;
    }
    const uint64_t from = starts->front();
    report.Pass(check,
                absl::StrFormat(
                    "%d ranks %s, and have the reference's bits at step %d",
                    plan.ranks, DescribeStart(life.source, from), life.until),
                {{"first_step", from}, {"last_step", life.until}});
  }
}

}  // namespace gpumemd::selftest
