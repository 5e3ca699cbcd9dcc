#include "client/worker/snapshot/fallback.h"

#include <algorithm>
#include <set>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/worker/resume/run_impl.h"
#include "client/worker/snapshot/job_format.h"
#include "client/worker/snapshot/job_view.h"
#include "client/worker/snapshot/plan.h"
#include "platform/errors.h"
#include "platform/status_macros.h"
#include "platform/text.h"

namespace gpumemd::snapshot {
namespace {

// An empty shard has no slices, and still counts the steps of its whole.
std::vector<Piece> ScalarsOfEmptyShards(const RunSpec& spec,
                                        const RunLayout& layout) {
  std::vector<Piece> pieces;
  for (size_t i = 0; i < spec.optimizers.size(); ++i) {
    for (size_t j = 0; j < spec.optimizers[i].parameters.size(); ++j) {
      const Parameter& parameter = layout.optimizers[i].parameters[j];
      if (parameter.size != 0) continue;
      const std::string& name =
          spec.weights[spec.optimizers[i].parameters[j].weight].name;
      pieces.push_back(Piece::Of({"step_counts/" + name, DType::kInt64},
                                 parameter.step_count));
      pieces.push_back(Piece::Of({"gradient_norms/" + name, DType::kFloat32},
                                 parameter.gradient_norm));
    }
  }
  return pieces;
}

}  // namespace

void DiscardImage(Client& client, std::string_view job) {
  const std::string name = ImagePool(job);
  absl::StatusOr<Pool> pool =
      client.OpenPool(name, Device::Host(), {.read_only = true});
  if (!pool.ok() || !pool->FindTensor(kImageTensor).ok()) return;
  // Where that fails, another rank of this node is at it.
  pool = client.OpenPool(name, Device::Host());
  if (pool.ok()) pool->Delete().IgnoreError();
}

absl::Status Fallback::Agree(const absl::Status& own) const {
  return run_.ranks().Agree(
      WithContext(own, "cannot use the snapshot " + Quote(source_)));
}

absl::StatusOr<Reader> Fallback::OpenImage() {
  absl::StatusOr<Pool> pool =
      client_.OpenPool(ImagePool(job_), Device::Host(), {.read_only = true});
  const absl::StatusOr<Tensor> image =
      pool.ok() ? pool->FindTensor(kImageTensor) : pool.status();
  if (!image.ok()) return absl::NotFoundError("nothing has been restored");
  return Reader::Open(*image);
}

absl::Status Fallback::OpenOwn() {
  const auto consider = [this](const std::string& name,
                               absl::StatusOr<Reader> found) -> absl::Status {
    if (absl::IsNotFound(found.status())) return absl::OkStatus();
    std::string best = std::exchange(source_, name);
    ASSIGN_OR_RETURN(Reader reader, std::move(found));
    uint64_t step = 0;
    int ranks = 0;
    if (!absl::SimpleAtoi(reader.Find(kStepKey), &step) ||
        !absl::SimpleAtoi(reader.Find(kRanksKey), &ranks) || ranks < 1) {
      return absl::FailedPreconditionError(
          "it is of a plain pool; bring it back with `gpumemctl restore`");
    }
    if (reader_ && step <= step_) {
      source_ = std::move(best);
    } else {
      reader_ = std::move(reader);
      step_ = step;
      ranks_ = ranks;
    }
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(consider(ImagePool(job_), OpenImage()));
  for (const std::string& path : options_.fallbacks) {
    RETURN_IF_ERROR(consider(path, Reader::Open(path)));
  }
  return absl::OkStatus();
}

std::optional<Piece> Fallback::PieceFor(const Slice& slice) const {
  const Manifest& manifest = run_.manifest;
  const Catalog& stored = reader_->layout().tensors;
  // With another number of ranks, all get rank 0's buffers.
  const int rank = ranks_ == manifest.ranks ? manifest.rank : 0;
  Piece piece = PieceOf(manifest.spec, slice, rank);
  if (stored.contains(piece.name)) return piece;
  if (Piece own = AsOwn(piece, rank); stored.contains(own.name)) return own;
  return slice.bits ? std::nullopt : std::optional(std::move(piece));
}

absl::Status Fallback::CheckFits(std::span<const Piece> pieces) const {
  const Manifest& manifest = run_.manifest;
  if (reader_->Find(kRulesKey) != RulesOf(manifest.spec)) {
    return absl::FailedPreconditionError(
        "it was trained with other optimizers; use the same kinds");
  }
  for (const auto& [name, tensor] : reader_->layout().tensors) {
    if (ranks_ == manifest.ranks || !IsOfOneRank(name) || IsDispensable(name)) {
      continue;
    }
    return absl::FailedPreconditionError(
        absl::StrCat(Quote(name),
                     " differs between ranks, and is no range of one whole, "
                     "so the job needs its ",
                     ranks_, " ranks"));
  }
  return reader_->Check(pieces);
}

absl::Status Fallback::CheckAllUsed(std::span<const Piece> pieces) {
  ASSIGN_OR_RETURN(const auto lists,
                   run_.ranks().GatherBytes(EncodePieces(pieces)));
  std::set<std::string> used;
  for (const std::string& list : lists) {
    ASSIGN_OR_RETURN(const std::vector<Piece> theirs, DecodePieces(list));
    for (const Piece& piece : theirs) used.insert(piece.name);
  }
  for (const auto& [name, tensor] : reader_->layout().tensors) {
    if (used.contains(name) || IsDispensable(name)) continue;
    return absl::FailedPreconditionError(
        "the job has no place for its " + Quote(name) +
        "; build the model and the optimizers as they were");
  }
  return absl::OkStatus();
}

absl::Status Fallback::ReadState() {
  ASSIGN_OR_RETURN(state_,
                   reader_->ReadTensor(
                       StatePiece(run_.manifest.rank % ranks_, state_).name));
  if (!options_.check_snapshot) return absl::OkStatus();
  return options_.check_snapshot(state_, ranks_);
}

// Checks all that needs no pool, but for the tensors' checksums.
absl::Status Fallback::Find() {
  RETURN_IF_ERROR(Agree(OpenOwn()));
  ASSIGN_OR_RETURN(const auto ids, run_.ranks().GatherBytes(
                                       reader_ ? reader_->Find(kIdKey) : ""));
  const auto odd = std::ranges::adjacent_find(ids, std::not_equal_to());
  if (odd != ids.end()) {
    return absl::FailedPreconditionError(absl::StrCat(
        "ranks ", odd - ids.begin(), " and ", odd - ids.begin() + 1,
        " do not find the same snapshot; give every node the same file, or "
        "run `gpumemctl restore` on each"));
  }
  if (!reader_) return absl::OkStatus();
  std::vector<Piece> pieces;
  for (const Slice& slice : SlicesOf(run_.manifest.spec)) {
    if (auto piece = PieceFor(slice)) pieces.push_back(*std::move(piece));
  }
  RETURN_IF_ERROR(Agree(CheckFits(pieces)));
  RETURN_IF_ERROR(Agree(CheckAllUsed(pieces)));
  return Agree(ReadState());
}

Progress Fallback::Reporting(const char* action) const {
  return [this, action, start = absl::Now()](uint64_t done, uint64_t total) {
    if (!options_.on_wait || absl::Now() - start < absl::Seconds(1))
      return true;
    const uint64_t tenths = done * 10 / std::max<uint64_t>(total, 1);
    return options_.on_wait(absl::StrCat(action, " ", Quote(source_), ": ",
                                         tenths * 10, "% of ",
                                         FormatBytes(total)));
  };
}

absl::Status Fallback::RequireCurrent(uint64_t step, absl::Time committed) {
  ASSIGN_OR_RETURN(committed, run_.ranks().TimeOfFirst(committed));
  // One that cannot be read is no reason to give up sound pools.
  const auto later_step =
      [&](const absl::StatusOr<Reader>& reader) -> uint64_t {
    uint64_t saved = 0;
    int64_t nanos = 0;
    const bool later = reader.ok() && reader->Find(kJobKey) == job_ &&
                       absl::SimpleAtoi(reader->Find(kStepKey), &saved) &&
                       absl::SimpleAtoi(reader->Find(kTimeKey), &nanos) &&
                       absl::FromUnixNanos(nanos) > committed;
    return later ? saved : 0;
  };
  uint64_t reached = later_step(OpenImage());
  if (options_.first_fallback_is_own && !options_.fallbacks.empty()) {
    reached =
        std::max(reached, later_step(Reader::Open(options_.fallbacks[0])));
  }
  return run_.ranks().Agree(
      reached > step
          ? absl::DataLossError(absl::StrCat("its pools are of step ", step,
                                             ", and it has since reached step ",
                                             reached, " elsewhere"))
          : absl::OkStatus());
}

absl::Status Fallback::Approve(const absl::Status& loss) {
  absl::Status status = Find();
  if (status.ok() && !reader_) {
    if (options_.fallbacks.empty()) return loss;
    status = absl::DataLossError("there is no snapshot at " +
                                 Quote(options_.fallbacks[0]));
  } else if (status.ok()) {
    status = Agree(reader_->Verify(run_.manifest.rank, run_.manifest.ranks,
                                   Reporting("checking")));
  }
  return WithContext(status, MessageOf(loss) + ", and its fallback fails too");
}

absl::Status Fallback::Fill() {
  const Manifest& manifest = run_.manifest;
  Transactor& transactor = *run_.transactor;
  const Catalog& stored = reader_->layout().tensors;
  std::vector<Piece> pieces;
  for (const Slice& slice : SlicesOf(manifest.spec, transactor.layout())) {
    std::optional<Piece> piece = PieceFor(slice);
    if (slice.bits) {
      transactor.optimizer(slice.optimizer)
          ->plan.set_masked(slice.parameter, piece.has_value());
    }
    if (piece) pieces.push_back(*std::move(piece));
  }
  for (Piece& piece :
       ScalarsOfEmptyShards(manifest.spec, transactor.layout())) {
    if (stored.contains(piece.name)) pieces.push_back(std::move(piece));
  }
  RETURN_IF_ERROR(
      reader_->Load(pieces, transactor.pool().device(), Reporting("loading")));
  run_.recovery.state = std::move(state_);
  // Or a sharded optimizer would start its masters from the weights.
  for (size_t i = 0; i < manifest.spec.optimizers.size(); ++i) {
    transactor.optimizer(i)->begun = true;
  }
  run_.first_step = step_;
  run_.recovery.snapshot = source_;
  run_.recovery.snapshot_ranks = ranks_;
  return absl::OkStatus();
}

absl::Status Fallback::Load() {
  if (run_.recovery.resumed) {
    DiscardImage(client_, job_);
    return absl::OkStatus();
  }
  absl::Status status;
  if (!options_.fresh && !reader_) status = Find();
  if (status.ok() && reader_) status = Agree(Fill());
  if (!status.ok()) {
    run_.transactor->pool().Delete().IgnoreError();
  } else if (options_.fresh || reader_) {
    run_.after_begin = [client = client_, job = job_]() mutable {
      DiscardImage(client, job);
    };
  }
  return status;
}

}  // namespace gpumemd::snapshot
