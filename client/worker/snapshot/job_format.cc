#include "client/worker/snapshot/job_format.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"

namespace gpumemd::snapshot {
namespace {

constexpr char kRankFolder[] = "ranks/";

// Weights and buffers have the names of a state dict, where those cannot be
// mistaken for anything else.
std::string NameOf(const RunSpec& spec, const Slice& slice, int rank) {
  const std::string& name = slice.whole.name;
  std::string own = name.substr(name.find('/') + 1);
  const bool is_buffer = name.starts_with("buffers/");
  if (slice.kind == Slice::Kind::kPerRank && (rank != 0 || !is_buffer)) {
    return absl::StrCat(kRankFolder, rank, "/", name);
  }
  const bool bare =
      is_buffer ? std::ranges::count(spec.weights, own, &TensorSpec::name) == 0
                : name.starts_with("weights/");
  return bare && own.find('/') == std::string::npos ? own : name;
}

}  // namespace

std::string RulesOf(const RunSpec& spec) {
  std::string rules;
  for (const RunSpec::Optimizer& optimizer : spec.optimizers) {
    absl::StrAppend(&rules, rules.empty() ? "" : ",",
                    static_cast<int>(optimizer.rule));
  }
  return rules;
}

Metadata JobMetadata(const Manifest& manifest, const Origin& origin,
                     std::string id) {
  return {{kIdKey, std::move(id)},
          {kJobKey, origin.job},
          {kTimeKey, absl::StrCat(absl::ToUnixNanos(origin.time))},
          {kStepKey, absl::StrCat(origin.step)},
          {kRanksKey, absl::StrCat(manifest.ranks)},
          {kRulesKey, RulesOf(manifest.spec)}};
}

Piece PieceOf(const RunSpec& spec, const Slice& slice, int rank) {
  TensorSpec whole = slice.whole;
  whole.name = NameOf(spec, slice, rank);
  if (slice.scales != nullptr) whole.dtype = DType::kFloat32;
  Piece piece = Piece::Of(whole, slice.data);
  piece.offset = slice.start * DTypeSize(whole.dtype);
  piece.bytes = slice.count * DTypeSize(whole.dtype);
  piece.scales = reinterpret_cast<char*>(slice.scales);
  if (slice.bits) {
    piece.form = Piece::Form::kBits;
  } else if (slice.scales != nullptr) {
    piece.form = slice.whole.dtype == DType::kFloat16
                     ? Piece::Form::kScaledFloat16
                     : Piece::Form::kScaledBFloat16;
  }
  return piece;
}

std::vector<Piece> PiecesOf(const Manifest& manifest, const RunLayout& layout,
                            const Record* record) {
  std::vector<Piece> pieces;
  const size_t slot = record != nullptr ? record->sequence % 2 : 0;
  for (const Slice& slice : SlicesOf(manifest.spec, layout, slot)) {
    pieces.emplace_back(PieceOf(manifest.spec, slice, manifest.rank)).absent =
        slice.bits && record != nullptr &&
        record->optimizers[slice.optimizer].masks[slice.parameter] ==
            OptimizerRecord::Mask::kNone;
  }
  return pieces;
}

Piece StatePiece(int rank, std::string& state) {
  return Piece::Of({absl::StrCat(kRankFolder, rank, "/state"),
                    DType::kUInt8,
                    {static_cast<int64_t>(state.size())}},
                   state.data());
}

Piece AsOwn(Piece piece, int rank) {
  const bool bare = piece.name.find('/') == std::string::npos;
  piece.name =
      absl::StrCat(kRankFolder, rank, bare ? "/weights/" : "/", piece.name);
  if (piece.bytes != piece.whole.bytes) {
    const uint64_t size = DTypeSize(piece.whole.dtype);
    absl::StrAppend(&piece.name, "@", piece.offset / size);
    piece.whole.shape = {static_cast<int64_t>(piece.bytes / size)};
    piece.whole.bytes = piece.bytes;
    piece.offset = 0;
  }
  return piece;
}

bool IsDispensable(std::string_view name) {
  if (!IsOfOneRank(name)) return false;
  name.remove_prefix(name.find('/', std::size(kRankFolder) - 1) + 1);
  return name == "state" || name.starts_with("buffers/");
}

bool IsOfOneRank(std::string_view name) {
  return name.starts_with(kRankFolder);
}

}  // namespace gpumemd::snapshot
