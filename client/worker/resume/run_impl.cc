#include "client/worker/resume/run_impl.h"

#include <algorithm>
#include <cstring>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/memory/listing.h"
#include "client/worker/resume/shared_base.h"
#include "platform/errors.h"
#include "platform/local_device.h"
#include "platform/status_macros.h"
#include "platform/text.h"

namespace gpumemd {
namespace {

using checkpoint::Store;

// The largest of the tenant's host pools that no process holds, for a message.
std::string DescribeIdlePools(Client& client) {
  constexpr size_t kMostNamed = 5;
  std::vector<ListedPool> pools =
      ListPools(client, "", "").value_or(std::vector<ListedPool>());
  std::erase_if(pools, [](const ListedPool& pool) {
    return !pool.idle || pool.bytes == 0 ||
           (pool.device != kHostDevice && !pool.asleep);
  });
  if (pools.empty()) return "None of your pools lies idle in host memory";
  std::ranges::sort(pools, std::greater(), &ListedPool::bytes);
  std::string text = "These pools of yours lie idle in host memory: ";
  for (size_t i = 0; i < std::min(pools.size(), kMostNamed); ++i) {
    absl::StrAppend(&text, i == 0 ? "" : ", ", Quote(pools[i].name), " (",
                    FormatBytes(pools[i].bytes), ")");
  }
  if (pools.size() <= kMostNamed) return text;
  return absl::StrCat(text, " and ", pools.size() - kMostNamed, " more");
}

}  // namespace

Run::Impl::Impl(Client client, std::string_view name, Device device,
                const RunOptions& options)
    : group_(options.group),
      job_{std::move(client), std::string(name), device, options,
           [this] {
             if (confirmer_ != nullptr) confirmer_->AwaitReads();
           }},
      opening_(std::make_unique<resume::Opening>(job_)),
      unusable_(absl::FailedPreconditionError(
          "the run has no table yet; call Attach first")),
      stream_(options.stream) {}

Run::Impl::~Impl() {
  if (provisional_) job_.pools->Delete().IgnoreError();
  Release();
}

void Run::Impl::Release() {
  token.reset();
  // The device may still write to the journal's pinned memory. Freeing the
  // digester's arrays waits for that.
  confirmer_.reset();
  job_.digester.reset();
  slots_.reset();
  spec_job.reset();
  last_ = {};
  stored_.reset();
  placement_.reset();
  opening_.reset();
  job_.live.reset();
  job_.journal.reset();
  job_.pools.reset();
  job_.ranks = group_ = resume::Ranks();
}

absl::Status Run::Impl::Open() {
  RETURN_IF_ERROR(opening_->Open(group_));
  recovery_ = opening_->recovery();
  step_ = opening_->step();
  table_ = opening_->table();
  if (table_ == nullptr) {
    ASSIGN_OR_RETURN(table_, state::Table::Create({}));
  }
  return absl::OkStatus();
}

absl::Status Run::Impl::CheckAttached() const {
  if (!inherited()) return unusable_;
  return absl::FailedPreconditionError(
      "the run belongs to the parent of this forked process");
}

absl::Status Run::Impl::CheckBegun() const {
  RETURN_IF_ERROR(CheckAttached());
  if (last_.cell != nullptr) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "the job is new; fill in its tensors and call Begin first");
}

absl::StatusOr<Run::Impl::Given> Run::Impl::Check(StateTable table) {
  Given given;
  given.data.reserve(table.tensors.size());
  for (const StateTensor& tensor : table.tensors) {
    given.data.push_back(tensor.data);
  }
  ASSIGN_OR_RETURN(given.table, state::Table::Create(std::move(table)));
  ASSIGN_OR_RETURN(given.shared,
                   resume::MapShared(job_.client, job_.device, *given.table,
                                     placement_.get()));
  RETURN_IF_ERROR(
      resume::CheckSharedAddresses(*given.table, given.shared, given.data));
  return given;
}

absl::Status Run::Impl::Place(Given given, const resume::Placement* previous) {
  if (placement_ == nullptr || given.table->given() != table_->given()) {
    ASSIGN_OR_RETURN(placement_,
                     job_.live->Place(given.table, previous, given.shared,
                                      job_.digester->backend(), stream_));
    table_ = std::move(given.table);
    stored_.reset();
  }
  data_ = std::move(given.data);
  copies_.reset();
  return absl::OkStatus();
}

absl::Status Run::Impl::Attach(StateTable table, Stream stream) {
  if (opening_ == nullptr || given_table_) {
    RETURN_IF_ERROR(unusable_);
    return absl::FailedPreconditionError(
        "the run has been given its table; change that with SetTable");
  }
  stream_ = job_.options.stream = stream;
  given_table_ = true;
  const absl::Status status = TakeOver(std::move(table));
  unusable_ = status.ok() ? status
                          : absl::FailedPreconditionError(
                                "the run could not take its table; open the "
                                "job again");
  return status;
}

absl::Status Run::Impl::TakeOver(StateTable table) {
  const resume::Ranks& ranks = job_.ranks;
  absl::StatusOr<Given> given = Check(std::move(table));
  RETURN_IF_ERROR(
      ranks.Agree(given.ok() && recovery_.resumed
                      ? opening_->TakeShared(*given->table, given->shared)
                      : given.status()));
  if (!recovery_.resumed) {
    RETURN_IF_ERROR(opening_->MakeWay(*given->table, given->shared));
    provisional_ = true;
  }
  RETURN_IF_ERROR(ranks.Agree(Place(*std::move(given), opening_->placement())));
  if (recovery_.source == RunSource::kSnapshot) {
    RETURN_IF_ERROR(opening_->fallback().Load(*placement_, job_.device));
  }
  ASSIGN_OR_RETURN(resume::Opening::Found found, opening_->Settle());
  // No rank goes on before all have voided their later commits.
  RETURN_IF_ERROR(ranks.Agree(Start(std::move(found))));
  const std::optional<state::Lineage> file = opening_->OwnFile();
  if (recovery_.resumed) opening_->fallback().DiscardImage();
  job_.options.on_wait = nullptr;
  // The ranks learn which slot they have in common.
  if (recovery_.resumed) confirmer_->AwaitCommon({}).IgnoreError();
  if (file) NoteSnapshot(job_.options.fallbacks[0], file->step, file->time);
  return confirmer_->status();
}

absl::Status Run::Impl::Start(resume::Opening::Found found) {
  last_ = std::move(found.commit);
  if (last_.cell != nullptr) RETURN_IF_ERROR(job_.pools->MarkBegun());
  if (recovery_.source != RunSource::kNone) {
    RETURN_IF_ERROR(RunCopies(
        PlanCopies(last_.cell ? last_.placement.get() : placement_.get()),
        stream_));
  }
  const RunOptions& options = job_.options;
  ASSIGN_OR_RETURN(slots_, checkpoint::Slots::Create(*job_.journal, job_.device,
                                                     options.host_copies,
                                                     std::move(found.slots)));
  RETURN_IF_ERROR(ExplainNoRoom(slots_->Reserve(*table_)));
  ASSIGN_OR_RETURN(confirmer_, resume::Confirmer::Create(
                                   *job_.journal, *slots_, job_.ranks,
                                   {.device = job_.device,
                                    .copy_every = options.copy_every,
                                    .host_copies = options.host_copies,
                                    .found = last_.cell,
                                    .diverged_at = found.diverged_at}));
  RETURN_IF_ERROR(job_.pools->StartGuard());
  return job_.digester->backend().Synchronize(stream_);
}

absl::Status Run::Impl::SetTable(StateTable table) {
  RETURN_IF_ERROR(CheckAttached());
  const std::shared_ptr<const resume::Placement> previous = placement_;
  ASSIGN_OR_RETURN(Given given, Check(std::move(table)));
  return Place(std::move(given), previous.get());
}

absl::Status Run::Impl::SetData(std::span<void* const> data) {
  RETURN_IF_ERROR(CheckAttached());
  if (data.size() != data_.size()) {
    return absl::InvalidArgumentError(
        absl::StrCat("the table has ", data_.size(), " tensors, and ",
                     data.size(), " addresses were given; give one for each"));
  }
  RETURN_IF_ERROR(
      resume::CheckSharedAddresses(*table_, placement_->homes, data));
  data_.assign(data.begin(), data.end());
  copies_.reset();
  return absl::OkStatus();
}

Run::Impl::Copies Run::Impl::PlanCopies(const resume::Placement* filled) const {
  std::set<char*> homes;
  if (filled != nullptr) homes = {filled->data.begin(), filled->data.end()};
  Copies copies;
  for (size_t i = 0; i < data_.size(); ++i) {
    const StateTensor& tensor = table_->tensors()[i];
    char* const home = placement_->data[table_->block_of(i)];
    char* const pooled = home + tensor.storage_offset;
    char* const own = static_cast<char*>(data_[i]);
    const uint64_t bytes = table_->bytes_of(i);
    if (own == nullptr || own == pooled || bytes == 0 ||
        (filled != nullptr && !homes.contains(home))) {
      continue;
    }
    (tensor.on_host || job_.device.is_host() ? copies.on_host : copies.on_gpu)
        .push_back({filled ? own : pooled, filled ? pooled : own, bytes});
  }
  return copies;
}

absl::Status Run::Impl::RunCopies(const Copies& copies, Stream stream) {
  for (const auto& [to, from, bytes] : copies.on_host) {
    std::memmove(to, from, bytes);
  }
  return job_.digester->Copy(copies.on_gpu, stream);
}

absl::Status Run::Impl::ExplainNoRoom(const absl::Status& status) {
  if (!absl::IsResourceExhausted(status)) return status;
  uint64_t bytes = 0;
  for (const state::Block& block : table_->blocks()) {
    bytes += block.bytes * checkpoint::ReplicasOf(block);
  }
  return absl::ResourceExhaustedError(absl::StrCat(
      "there is no room for its host copies, which take ", FormatBytes(bytes),
      ": ", status.message(), ". ", DescribeIdlePools(job_.client),
      ". Delete pools with `gpumemctl delete`, ask for a larger host budget or "
      "memory limit, or turn `host_copies` off and keep a snapshot"));
}

absl::Status Run::Impl::StoreTable(Stream stream) {
  RETURN_IF_ERROR(ExplainNoRoom(slots_->Reserve(*table_)));
  RETURN_IF_ERROR(job_.digester->Plan(*table_, placement_->data, stream));
  ASSIGN_OR_RETURN(stored_,
                   job_.journal->WriteTable(table_, placement_->HomeNames()));
  return absl::OkStatus();
}

absl::Status Run::Impl::CheckAwake() const {
  if (!job_.pools->live().asleep()) return absl::OkStatus();
  return absl::FailedPreconditionError("its pool is asleep; wake it first");
}

absl::Status Run::Impl::PrepareCommit(std::string_view state, Stream stream) {
  RETURN_IF_ERROR(CheckAwake());
  if (state.size() > kMaxStateBytes) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the state of a commit has ", state.size(), " bytes, and the limit is ",
        kMaxStateBytes, "; keep large arrays as tensors"));
  }
  ASSIGN_OR_RETURN(const bool capturing,
                   job_.digester->backend().Capturing(stream));
  if (capturing) {
    return absl::FailedPreconditionError(
        "a commit cannot be captured in a CUDA graph; commit after each "
        "replay");
  }
  stream_ = stream;
  if (spec_job != nullptr) {
    if (auto table = spec_job->ChangedTable()) {
      RETURN_IF_ERROR(SetTable(*std::move(table)));
    }
  }
  // The commit overwrites the pool's copies of the program's own tensors.
  confirmer_->AwaitReads(stream);
  RETURN_IF_ERROR(ExplainNoRoom(confirmer_->status()));
  return stored_ == nullptr ? StoreTable(stream) : absl::OkStatus();
}

absl::Status Run::Impl::Record(std::string_view state, uint64_t step,
                               bool first, Stream stream) {
  if (!copies_) copies_ = PlanCopies(nullptr);
  RETURN_IF_ERROR(RunCopies(*copies_, stream));
  const uint64_t sequence = last_.cell ? last_.cell->commit.id.sequence + 1 : 1;
  auto cell = std::make_shared<checkpoint::Cell>(
      checkpoint::Cell{.commit = {{sequence, job_.journal->header()->branch},
                                  step,
                                  absl::Now(),
                                  table_,
                                  std::string(state)},
                       .stored = stored_});
  RETURN_IF_ERROR(job_.journal->WriteCell(*cell, placement_->data));
  const checkpoint::Chunk& chunk = cell->blob.chunk();
  RETURN_IF_ERROR(slots_->pinner().Pin(
      {{std::span(checkpoint::DataOf(chunk), chunk->bytes())}}));
  RETURN_IF_ERROR(job_.digester->Queue(cell->sums, &cell->blob.words().seal,
                                       cell->blob.checksum(), stream));
  if (!first && (!committed_ || last_.cell->stored != stored_)) {
    confirmer_->PrepareSlots();
  }
  last_ = {std::move(cell), placement_};
  step_ = step;
  committed_ = true;
  guarded_ = std::exchange(guarding_, false);
  return confirmer_->Submit(last_, first, guarded_);
}

absl::Status Run::Impl::Begin(std::string_view state, Stream stream) {
  RETURN_IF_ERROR(CheckAttached());
  if (committed_) {
    return absl::FailedPreconditionError(
        "the job has begun already; call Begin only before the first commit");
  }
  RETURN_IF_ERROR(job_.ranks.Agree(PrepareCommit(state, stream)));
  provisional_ = false;
  absl::Status copied = Record(state, step_, /*first=*/true, stream);
  if (copied.ok()) copied = Protect();
  if (!copied.ok()) {
    // A successor would take the job for new, so no commit may follow.
    unusable_ = absl::FailedPreconditionError(
        "the run could not begin; open the job again");
    return copied;
  }
  Store(job_.journal->header()->begun, 1);
  RETURN_IF_ERROR(job_.ranks.Agree(job_.pools->MarkBegun()));
  opening_->fallback().DiscardImage();
  confirmer_->PrepareSlots();
  return absl::OkStatus();
}

absl::Status Run::Impl::Commit(std::string_view state, Stream stream) {
  RETURN_IF_ERROR(CheckBegun());
  RETURN_IF_ERROR(PrepareCommit(state, stream));
  RETURN_IF_ERROR(Record(state, step_ + 1, /*first=*/false, stream));
  for (const auto& weak : std::exchange(after_commit, {})) {
    if (const auto callback = weak.lock()) (*callback)();
  }
  return absl::OkStatus();
}

absl::Status Run::Impl::BeforeUpdate(Stream stream) {
  RETURN_IF_ERROR(CheckAttached());
  guarding_ = true;
  confirmer_->AwaitReads(stream);
  return absl::OkStatus();
}

absl::StatusOr<RunProgress> Run::Impl::Progress(bool wait) {
  if (confirmer_ == nullptr || inherited()) {
    return opening_ == nullptr
               ? ended_at_
               : RunProgress{.usable_step = step_,
                             .diverged_at = opening_->diverged_at()};
  }
  // After a failure, what was confirmed before it still stands.
  if (wait) confirmer_->AwaitRounds().IgnoreError();
  RunProgress progress = confirmer_->progress();
  if (resume::PoolGuard* const guard = job_.pools->guard()) {
    progress.unprotected = guard->TakeTrouble();
  }
  return progress;
}

std::shared_future<resume::Confirmer::Copied> Run::Impl::CopyLastCommit(
    bool wait) {
  return confirmer_->Demand(last_, guarded_ && !wait, CheckAwake());
}

void Run::Impl::NoteSnapshot(const std::string& path, uint64_t step,
                             absl::Time time) {
  const RunOptions& options = job_.options;
  if (options.host_copies || step < confirmer_->progress().copied_step ||
      std::ranges::count(options.fallbacks, path) == 0) {
    return;
  }
  job_.journal->SetStatus(step, time);
}

absl::Status Run::Impl::Protect() {
  RETURN_IF_ERROR(CheckBegun());
  if (!job_.options.host_copies) return confirmer_->AwaitRounds();
  const absl::Status own = CopyLastCommit(true).get().status();
  const absl::Status common = confirmer_->AwaitCommon(last_.cell->commit.id);
  return WithContext(own.ok() ? common : ExplainNoRoom(own),
                     absl::StrCat("cannot copy step ", step_, " to the host"));
}

absl::Status Run::Impl::GiveUp() {
  resume::PoolGuard* const guard = job_.pools->guard();
  ASSIGN_OR_RETURN(const std::vector<int> kept,
                   job_.ranks.Gather<int>(guard && guard->StopToDelete()));
  if (std::ranges::count(kept, 0) == 0) return job_.Condemn();
  // Any other pools of this name may be another writer's by now. The mark lies
  // in the job's own memory, so it holds even if only a keeper has that.
  Store(job_.journal->header()->discarding, 1);
  return job_.ranks.Agree(absl::OkStatus());
}

absl::Status Run::Impl::End(bool delete_pools, Stream stream) {
  RETURN_IF_ERROR(CheckAttached());
  RETURN_IF_ERROR(confirmer_->Stop());
  RETURN_IF_ERROR(job_.digester->backend().Synchronize(stream));
  if (delete_pools) {
    RETURN_IF_ERROR(GiveUp());
  } else if (resume::PoolGuard* const guard = job_.pools->guard()) {
    guard->StopToKeep();
  }
  Store(job_.journal->header()->attached_at, 0);
  if (delete_pools || provisional_) RETURN_IF_ERROR(job_.pools->Delete());
  provisional_ = false;
  ASSIGN_OR_RETURN(ended_at_, Progress(/*wait=*/false));
  unusable_ = absl::FailedPreconditionError(
      "the run has ended; resume the job again to go on");
  Release();
  return absl::OkStatus();
}

}  // namespace gpumemd
