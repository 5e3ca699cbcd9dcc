#include "client/worker/snapshot/plan.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "client/worker/snapshot/job_format.h"
#include "platform/text.h"

namespace gpumemd::snapshot {

// A line for each: numbers, a tab, and the name, which has no control
// characters.
std::string EncodePieces(std::span<const Piece> pieces) {
  std::string encoded;
  for (const Piece& piece : pieces) {
    absl::StrAppend(
        &encoded, piece.offset, " ", piece.bytes, " ",
        static_cast<int>(piece.whole.dtype), " ", piece.whole.bytes, " ",
        piece.absent ? 1 : 0, " ", static_cast<int64_t>(piece.digest), " ",
        absl::StrJoin(piece.whole.shape, " "), "\t", piece.name, "\n");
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
    if (!valid || numbers.size() < 6) {
      return absl::FailedPreconditionError(
          "another rank is not taking this snapshot; make the same calls on "
          "every rank, with one version of gpumemd");
    }
    pieces.push_back({.name = halves.second,
                      .whole = {static_cast<DType>(numbers[2]),
                                {numbers.begin() + 6, numbers.end()},
                                static_cast<uint64_t>(numbers[3])},
                      .offset = static_cast<uint64_t>(numbers[0]),
                      .bytes = static_cast<uint64_t>(numbers[1]),
                      .absent = numbers[4] != 0,
                      .digest = static_cast<uint64_t>(numbers[5])});
  }
  return pieces;
}

void SeparateDiffering(std::span<std::vector<Piece>> ranks) {
  struct Offer {
    int rank;
    Piece* piece;
  };
  std::map<std::string, std::vector<Offer>> offers;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    for (Piece& piece : ranks[rank])
      offers[piece.name].push_back({rank, &piece});
  }
  // Ranges that overlap only in part cannot be compared, so they differ too.
  const auto differ = [](const Offer& first, const Offer& second) {
    const Piece& a = *first.piece;
    const Piece& b = *second.piece;
    return a.whole != b.whole ||
           (b.offset < a.offset + a.bytes &&
            std::tie(a.offset, a.bytes, a.absent, a.digest) !=
                std::tie(b.offset, b.bytes, b.absent, b.digest));
  };
  for (auto& [name, of_tensor] : offers) {
    if (ranks.size() == 1 || IsOfOneRank(name)) continue;
    std::ranges::sort(of_tensor, {},
                      [](const Offer& offer) { return offer.piece->offset; });
    if (std::ranges::adjacent_find(of_tensor, differ) == of_tensor.end())
      continue;
    for (const auto& [rank, piece] : of_tensor) *piece = AsOwn(*piece, rank);
  }
  for (std::vector<Piece>& pieces : ranks) {
    std::erase_if(pieces, [](const Piece& piece) { return piece.absent; });
  }
}

absl::StatusOr<Catalog> ShareOut(std::span<std::vector<Piece>> ranks,
                                 Prefer prefer) {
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
    // At each offset, the longest piece of the preferred rank.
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
      if (prefer == Prefer::kLeastBusy) load[rank] += piece.bytes;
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
