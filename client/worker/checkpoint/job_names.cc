#include "client/worker/checkpoint/job_names.h"

#include <set>
#include <unordered_map>
#include <utility>

#include "absl/strings/str_cat.h"

namespace gpumemd::snapshot {
namespace {

constexpr std::string_view kRankFolder = "ranks/";
constexpr std::string_view kWeightFolder = "weights/";
constexpr std::string_view kBufferFolder = "buffers/";

std::string_view FolderOf(StateRole role) {
  if (role == StateRole::kOptimizerState) return "";
  return role == StateRole::kWeight ? kWeightFolder : kBufferFolder;
}

std::string InRankFolder(int rank, std::string_view name) {
  return absl::StrCat(std::string(kRankFolder), rank, "/", std::string(name));
}

std::string_view WithoutRank(std::string_view name) {
  if (!IsOfOneRank(name)) return name;
  return name.substr(name.find('/', kRankFolder.size()) + 1);
}

// Weights and rank 0's buffers have the names of a state dict, where those
// cannot be mistaken for anything else.
std::string FileName(const StateTensor& tensor, const std::string& own,
                     int rank, const std::set<std::string>& weights) {
  const bool buffer = tensor.role == StateRole::kBuffer;
  const bool simple = own.find('/') == std::string::npos;
  std::string folder(FolderOf(tensor.role));
  if (folder.empty() && (simple || IsOfOneRank(own))) folder = "optimizer/";
  if (tensor.per_rank || (buffer && !tensor.slice && rank != 0)) {
    return InRankFolder(rank, folder + own);
  }
  const bool bare = simple && (buffer ? !weights.contains(own)
                                      : tensor.role == StateRole::kWeight);
  return bare ? own : folder + own;
}

}  // namespace

std::string PartName(int rank, std::string_view part) {
  return InRankFolder(rank, part);
}

TensorSpec WholeOf(const StateTensor& tensor) {
  TensorSpec whole = tensor.spec;
  if (!tensor.whole.empty()) whole.name = tensor.whole;
  const std::string_view folder = FolderOf(tensor.role);
  if (whole.name.starts_with(folder)) whole.name.erase(0, folder.size());
  if (tensor.slice) {
    whole.shape = tensor.slice->whole_shape;
    whole.strides = tensor.slice->whole_strides;
  }
  if (tensor.bits) whole.dtype = DType::kBool;
  if (!tensor.scales.empty()) whole.dtype = DType::kFloat32;
  return whole;
}

std::vector<TablePiece> PiecesOf(const state::Table& table,
                                 std::span<char* const> data, int rank) {
  const std::span tensors = table.tensors();
  const auto address = [&](size_t i) -> char* {
    char* block = data.empty() ? nullptr : data[table.block_of(i)];
    return block == nullptr ? nullptr : block + tensors[i].storage_offset;
  };
  std::set<std::string> weights;
  std::unordered_map<std::string_view, char*> scales;
  for (const StateTensor& tensor : tensors) {
    if (tensor.role == StateRole::kWeight) weights.insert(WholeOf(tensor).name);
    if (!tensor.scales.empty()) scales[tensor.scales] = nullptr;
  }
  for (size_t i = 0; i < tensors.size(); ++i) {
    const auto found = scales.find(tensors[i].spec.name);
    if (found != scales.end()) found->second = address(i);
  }
  std::vector<TablePiece> pieces;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const StateTensor& tensor = tensors[i];
    if (scales.contains(tensor.spec.name)) continue;
    TensorSpec whole = WholeOf(tensor);
    whole.name = FileName(tensor, whole.name, rank, weights);
    Piece piece = Piece::Of(whole, address(i));
    if (tensor.slice) {
      piece.offset = tensor.slice->start * DTypeSize(whole.dtype);
      piece.bytes = tensor.slice->count * DTypeSize(whole.dtype);
    }
    if (tensor.bits) {
      piece.form = Piece::Form::kBits;
    } else if (!tensor.scales.empty()) {
      piece.scales = scales[tensor.scales];
      piece.form = Piece::Form::kScaled;
      piece.scaled_dtype = tensor.spec.dtype;
    }
    if (piece.bytes != 0) pieces.push_back({i, std::move(piece)});
  }
  return pieces;
}

Piece AsOwn(Piece piece, int rank) {
  const bool bare = piece.name.find('/') == std::string::npos;
  piece.name =
      InRankFolder(rank, std::string(bare ? kWeightFolder : "") + piece.name);
  if (piece.bytes != piece.whole.bytes) {
    const uint64_t size = DTypeSize(piece.whole.dtype);
    absl::StrAppend(&piece.name, "@", piece.offset / size);
    piece.whole.shape = {static_cast<int64_t>(piece.bytes / size)};
    piece.whole.bytes = piece.bytes;
    piece.offset = 0;
  }
  return piece;
}

bool IsOfOneRank(std::string_view name) {
  return name.starts_with(kRankFolder);
}

bool IsDispensable(std::string_view name) {
  const std::string_view own = WithoutRank(name);
  return IsOfOneRank(name) && (own == kStatePart || own == kTablePart ||
                               own.starts_with(kBufferFolder));
}

StateTensor TensorNamed(std::string name, const Stored& stored) {
  name = WithoutRank(std::string_view(name).substr(0, name.find('@')));
  if (name.find('/') == std::string::npos) name.insert(0, kWeightFolder);
  StateRole role = StateRole::kOptimizerState;
  if (name.starts_with(kWeightFolder)) role = StateRole::kWeight;
  if (name.starts_with(kBufferFolder)) role = StateRole::kBuffer;
  return {{std::move(name), stored.dtype, stored.shape}, role};
}

}  // namespace gpumemd::snapshot
