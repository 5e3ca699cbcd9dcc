#include "client/worker/snapshot/plan.h"

#include <algorithm>
#include <map>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "platform/text.h"

namespace gpumemd::snapshot {

// A line for each: numbers, a tab, and the name, which has no control
// characters.
std::string EncodePieces(std::span<const Piece> pieces) {
  std::string encoded;
  for (const Piece& piece : pieces) {
    absl::StrAppend(&encoded, piece.offset, " ", piece.bytes, " ",
                    static_cast<int>(piece.whole.dtype), " ", piece.whole.bytes,
                    " ", absl::StrJoin(piece.whole.shape, " "), "\t",
                    piece.name, "\n");
  }
  return encoded;
}

absl::StatusOr<std::vector<Piece>> DecodePieces(std::string_view encoded) {
  std::vector<Piece> pieces;
  for (const absl::string_view line :
       absl::StrSplit(absl::string_view(encoded.data(), encoded.size()), '\n',
                      absl::SkipEmpty())) {
    const std::pair<absl::string_view, std::string> halves =
        absl::StrSplit(line, '\t');
    std::vector<int64_t> numbers;
    bool valid = true;
    for (const absl::string_view word :
         absl::StrSplit(halves.first, ' ', absl::SkipEmpty())) {
      valid = valid && absl::SimpleAtoi(word, &numbers.emplace_back());
    }
    if (!valid || numbers.size() < 4) {
      return absl::FailedPreconditionError(
          "another rank is not taking this snapshot; make the same calls on "
          "every rank, with one version of gpumemd");
    }
    pieces.push_back({halves.second,
                      {static_cast<DType>(numbers[2]),
                       {numbers.begin() + 4, numbers.end()},
                       static_cast<uint64_t>(numbers[3])},
                      static_cast<uint64_t>(numbers[0]),
                      static_cast<uint64_t>(numbers[1])});
  }
  return pieces;
}

absl::StatusOr<Catalog> ShareOut(std::span<std::vector<Piece>> ranks) {
  struct Offer {
    size_t rank;
    Piece piece;
  };
  std::map<std::string, std::vector<Offer>> offers;
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    for (Piece& piece : std::exchange(ranks[rank], {})) {
      std::vector<Offer>& of_tensor = offers[piece.name];
      of_tensor.push_back({rank, std::move(piece)});
    }
  }
  Catalog catalog;
  std::vector<uint64_t> load(ranks.size());
  for (auto& [name, candidates] : offers) {
    const Stored& whole = catalog[name] = candidates[0].piece.whole;
    // At each offset, the longest piece of the rank that has least to do.
    std::ranges::sort(candidates, {}, [&](const Offer& offer) {
      return std::tuple(offer.piece.offset, ~offer.piece.bytes,
                        load[offer.rank], offer.rank);
    });
    uint64_t covered = 0;
    for (auto& [rank, piece] : candidates) {
      const uint64_t end = piece.offset + piece.bytes;
      if (piece.whole.dtype != whole.dtype ||
          piece.whole.shape != whole.shape || end > whole.bytes) {
        return absl::FailedPreconditionError(
            "two different tensors are called " + Quote(name) +
            "; rename one of them");
      }
      if (piece.offset > covered) break;
      if (end <= covered) continue;
      piece.skipped = covered - piece.offset;
      piece.offset = covered;
      piece.bytes = end - covered;
      load[rank] += piece.bytes;
      covered = end;
      ranks[rank].push_back(std::move(piece));
    }
    if (covered != whole.bytes) {
      return absl::FailedPreconditionError(
          absl::StrCat("no rank holds byte ", covered, " of ", Quote(name)));
    }
  }
  return catalog;
}

}  // namespace gpumemd::snapshot
