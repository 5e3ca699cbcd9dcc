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

absl::StatusOr<std::vector<std::string>> Gather(Ranks& ranks, std::string own) {
  if (!ranks.group()) return std::vector{std::move(own)};
  return ranks.group()->AllGatherBytes(own);
}

// The job's tensors with no memory behind them, so that a snapshot can be
// checked before anything is discarded for it.
std::vector<Piece> WeightsOf(const RunSpec& spec, int rank) {
  std::vector<Slice> slices;
  slices.reserve(spec.weights.size());
  for (const TensorSpec& weight : spec.weights) slices.push_back({weight});
  for (const RunSpec::Shard& shard : spec.shards) {
    Slice& slice = slices[shard.weight];
    if (shard.start) {
      slice.whole = {slice.whole.name, slice.whole.dtype, shard.whole_shape};
    } else {
      slice.kind = Slice::Kind::kPerRank;
    }
  }
  std::vector<Piece> pieces;
  for (Slice& slice : slices) {
    if (std::ranges::count(slice.whole.shape, 0) != 0) continue;
    slice.whole.name.insert(0, "weights/");
    pieces.push_back(PieceOf(spec, slice, rank));
  }
  return pieces;
}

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

absl::Status Fallback::OpenOwn() {
  source_ = ImagePool(job_);
  absl::StatusOr<Pool> pool =
      client_.OpenPool(source_, Device::Host(), {.read_only = true});
  const absl::StatusOr<Tensor> image =
      pool.ok() ? pool->FindTensor(kImageTensor) : pool.status();
  if (image.ok()) {
    ASSIGN_OR_RETURN(reader_, Reader::Open(*image));
  } else {
    source_ = options_.fallback;
    if (source_.empty()) return absl::OkStatus();
    absl::StatusOr<Reader> file = Reader::Open(source_);
    if (absl::IsNotFound(file.status())) return absl::OkStatus();
    ASSIGN_OR_RETURN(reader_, std::move(file));
  }
  if (!absl::SimpleAtoi(reader_->Find(kStepKey), &step_) ||
      !absl::SimpleAtoi(reader_->Find(kRanksKey), &ranks_) || ranks_ < 1) {
    return absl::FailedPreconditionError(
        "it is of a plain pool; bring it back with `gpumemctl restore`");
  }
  return CheckFits();
}

absl::Status Fallback::CheckFits() const {
  const Manifest& manifest = run_.manifest;
  if (reader_->Find(kRulesKey) != RulesOf(manifest.spec)) {
    return absl::FailedPreconditionError(
        "it was trained with other optimizers; use the same kinds");
  }
  const std::vector<Piece> weights = WeightsOf(manifest.spec, manifest.rank);
  for (const Piece& weight : weights) {
    if (ranks_ == manifest.ranks || !IsOfOneRank(weight.name)) continue;
    return absl::FailedPreconditionError(absl::StrCat(
        "the shard ", Quote(weight.name),
        " is no range of its whole, so it needs its ", ranks_, " ranks"));
  }
  return reader_->Check(weights);
}

absl::Status Fallback::Find() {
  RETURN_IF_ERROR(Agree(OpenOwn()));
  ASSIGN_OR_RETURN(const auto ids,
                   Gather(run_.ranks(), reader_ ? reader_->Find(kIdKey) : ""));
  const auto odd = std::ranges::adjacent_find(ids, std::not_equal_to());
  if (odd == ids.end()) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      "ranks ", odd - ids.begin(), " and ", odd - ids.begin() + 1,
      " do not find the same snapshot; give every node the same file"));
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

absl::Status Fallback::Approve(const absl::Status& loss) {
  absl::Status status = Find();
  if (status.ok() && !reader_) {
    if (options_.fallback.empty()) return loss;
    status = absl::DataLossError("there is no snapshot at " + Quote(source_));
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
  // With another number of ranks, all get rank 0's buffers.
  const int as_rank = ranks_ == manifest.ranks ? manifest.rank : 0;
  std::vector<Piece> pieces;
  for (const Slice& slice : SlicesOf(manifest.spec, transactor.layout())) {
    Piece piece = PieceOf(manifest.spec, slice, as_rank);
    if (slice.bits) {
      const bool masked = stored.contains(piece.name);
      transactor.optimizer(slice.optimizer)
          ->plan.set_masked(slice.parameter, masked);
      if (!masked) continue;
    }
    pieces.push_back(std::move(piece));
  }
  for (Piece& piece :
       ScalarsOfEmptyShards(manifest.spec, transactor.layout())) {
    if (stored.contains(piece.name)) pieces.push_back(std::move(piece));
  }

  ASSIGN_OR_RETURN(const auto lists,
                   Gather(run_.ranks(), EncodePieces(pieces)));
  RETURN_IF_ERROR(reader_->Check(pieces));
  std::set<std::string> used;
  for (const std::string& list : lists) {
    ASSIGN_OR_RETURN(const std::vector<Piece> theirs, DecodePieces(list));
    for (const Piece& piece : theirs) used.insert(piece.name);
  }
  for (const auto& [name, tensor] : stored) {
    if (used.contains(name) || IsOfOneRank(name)) continue;
    return absl::FailedPreconditionError(
        "the job has no place for its " + Quote(name) +
        "; build the model and the optimizers as they were");
  }

  RETURN_IF_ERROR(
      reader_->Load(pieces, transactor.pool().device(), Reporting("loading")));
  std::string& state = run_.recovery.state;
  ASSIGN_OR_RETURN(state, reader_->ReadTensor(
                              StatePiece(manifest.rank % ranks_, state).name));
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
  if (run_.recovery.resumed) return absl::OkStatus();
  absl::Status status;
  if (!options_.fresh && !reader_) status = Find();
  if (status.ok() && reader_) status = Agree(Fill());
  if (!status.ok()) {
    run_.transactor->pool().Delete().IgnoreError();
  } else if (options_.fresh || source_ == ImagePool(job_)) {
    run_.after_begin = [client = client_, job = job_]() mutable {
      DiscardImage(client, job);
    };
  }
  return status;
}

}  // namespace gpumemd::snapshot
