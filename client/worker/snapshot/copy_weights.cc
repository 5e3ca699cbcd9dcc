#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/worker/snapshot/job_format.h"
#include "client/worker/snapshot/job_view.h"
#include "client/worker/snapshot/plan.h"
#include "gpumemd/snapshot.h"
#include "platform/errors.h"
#include "platform/status_macros.h"
#include "platform/text.h"

namespace gpumemd::snapshot {
namespace {

struct Transfer {
  size_t rank;
  char* to;
  const char* from;
  uint64_t bytes;
};

std::string Form(const TensorSpec& spec) {
  return Describe(StoredAs(spec).second) + " as " + Quote(StoredAs(spec).first);
}

bool IsValid(const TensorSpec& spec) {
  const auto negative = [](int64_t number) { return number < 0; };
  return (spec.strides.empty() || spec.strides.size() == spec.shape.size()) &&
         std::ranges::none_of(spec.shape, negative) &&
         std::ranges::none_of(spec.strides, negative);
}

// What fills the destinations, with the buffers of commits that use `slot`.
absl::StatusOr<std::vector<Transfer>> Plan(
    JobView& job, std::span<const Destination> destinations, size_t slot) {
  std::map<std::string, const Destination*> wanted;
  for (const Destination& destination : destinations) {
    const TensorSpec& spec = destination.spec;
    if (IsValid(spec) && StoredAs(spec).second.bytes == 0) continue;
    if (!IsValid(spec) || destination.data == nullptr ||
        !wanted.emplace(spec.name, &destination).second) {
      return absl::InvalidArgumentError(
          Quote(spec.name) +
          " needs one destination, with memory and a valid shape");
    }
  }
  std::vector<std::vector<Piece>> pieces;
  std::set<std::string> fitting;
  for (const JobView::Rank& rank : job.ranks()) {
    std::vector<Piece>& own = pieces.emplace_back();
    for (Slice slice : SlicesOf(rank.manifest.spec, rank.layout, slot)) {
      std::string& name = slice.whole.name;
      const bool is_buffer = name.starts_with("buffers/");
      if (is_buffer ? rank.manifest.rank != 0
                    : !name.starts_with("weights/") ||
                          slice.kind == Slice::Kind::kPerRank) {
        continue;
      }
      const auto found = wanted.find(name.erase(0, name.find('/') + 1));
      if (found == wanted.end()) continue;
      const TensorSpec& spec = found->second->spec;
      if (StoredAs(spec) == StoredAs(slice.whole)) {
        fitting.insert(name);
      } else if (fitting.contains(name)) {
        continue;  // Another tensor, under the name that a lower rank has too.
      } else {
        return absl::FailedPreconditionError(
            absl::StrCat("it has ", Form(slice.whole), ", not ", Form(spec),
                         "; build the model as the trainer does"));
      }
      Piece& piece = own.emplace_back(Piece::Of(spec, slice.data));
      piece.name = name;
      piece.offset = slice.start * DTypeSize(spec.dtype);
      piece.bytes = slice.count * DTypeSize(spec.dtype);
    }
  }
  ASSIGN_OR_RETURN(const Catalog found, ShareOut(pieces, Prefer::kLowestRank));
  for (const auto& [name, destination] : wanted) {
    if (found.contains(name)) continue;
    return absl::NotFoundError("it has no whole weight or buffer " +
                               Quote(name) +
                               "; see `gpumemctl tensors` for its names");
  }
  std::vector<Transfer> transfers;
  for (size_t rank = 0; rank < pieces.size(); ++rank) {
    for (const Piece& piece : pieces[rank]) {
      auto* whole = static_cast<char*>(wanted[piece.name]->data);
      transfers.push_back({rank, whole + piece.offset,
                           piece.data + piece.skipped, piece.bytes});
    }
  }
  return transfers;
}

absl::StatusOr<uint64_t> Copy(Client& client, std::string_view name,
                              std::span<const Destination> destinations,
                              Device device, const ReadOptions& options,
                              Stream stream) {
  ASSIGN_OR_RETURN(Pool pool, OpenToRead(client, name, options.owner));
  ASSIGN_OR_RETURN(JobView job,
                   JobView::Open(client, std::move(pool), options));
  std::vector<Transfer> plans[2];
  for (const size_t slot : {0, 1}) {
    ASSIGN_OR_RETURN(plans[slot], Plan(job, destinations, slot));
  }
  ASSIGN_OR_RETURN(const auto own, Copier::Create(device));
  RETURN_IF_ERROR(own->Follow(stream));
  RETURN_IF_ERROR(own->Wait());
  // A pool's memory is mapped for its own GPU, so that one does the copying.
  std::vector<std::unique_ptr<Copier>> copiers;
  for (const JobView::Rank& rank : job.ranks()) {
    const Device source = rank.pool.device();
    ASSIGN_OR_RETURN(copiers.emplace_back(),
                     Copier::Create(source.is_host() ? device : source));
  }
  return job.AtWholeStep([&](uint64_t sequence) {
    absl::Status status;
    for (const auto& [rank, to, from, bytes] : plans[sequence % 2]) {
      status.Update(copiers[rank]->Copy(to, from, bytes));
    }
    for (const auto& copier : copiers) status.Update(copier->Wait());
    return status;
  });
}

}  // namespace

absl::StatusOr<uint64_t> CopyWeights(Client& client, std::string_view job,
                                     std::span<const Destination> destinations,
                                     Device device, const ReadOptions& options,
                                     Stream stream) {
  auto step = Copy(client, job, destinations, device, options, stream);
  RETURN_IF_ERROR(
      WithContext(step.status(), "cannot copy the weights of " + Quote(job)));
  return step;
}

}  // namespace gpumemd::snapshot
