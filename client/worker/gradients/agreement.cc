#include "client/worker/gradients/agreement.h"

#include <zlib.h>

#include <algorithm>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "platform/status_macros.h"
#include "platform/text.h"

namespace gpumemd {
namespace {

// A line for each thing that must be the same.
std::string Describe(std::span<const GradientSpec> specs,
                     const AveragerOptions& options) {
  std::string text = absl::StrCat(
      "the wire dtype ",
      options.wire ? std::string(DTypeName(*options.wire)) : "none",
      "\nbuckets of ", options.bucket_bytes, " bytes\n",
      options.pool ? "buckets in a pool\n" : "buckets in no pool\n");
  for (const GradientSpec& spec : specs) {
    absl::StrAppend(&text, "the gradient of ", Printable(spec.name), ", ",
                    spec.count, " of ", std::string(DTypeName(spec.dtype)),
                    "\n");
  }
  return text + "no more gradients";
}

}  // namespace

absl::Status AgreeOnGradients(const Communicator& communicator,
                              std::span<const GradientSpec> specs,
                              const AveragerOptions& options,
                              const absl::Status& own) {
  if (communicator.size() == 1) return own;
  const std::string text = Describe(specs, options);
  const uLong checksum =
      crc32_z(0, reinterpret_cast<const Bytef*>(text.data()), text.size());
  ASSIGN_OR_RETURN(const auto summaries,
                   communicator.AllGatherBytes(
                       own.ok() ? absl::StrCat(checksum)
                                : absl::StrCat(": ", own.message())));
  RETURN_IF_ERROR(own);
  int odd = 0;
  for (int rank = 0; rank < communicator.size(); ++rank) {
    if (summaries[rank].starts_with(':')) {
      return absl::FailedPreconditionError(absl::StrCat(
          "rank ", rank, " cannot average its gradients", summaries[rank]));
    }
    if (odd == 0 && summaries[rank] != summaries[0]) odd = rank;
  }
  if (odd == 0) return absl::OkStatus();

  const bool asked = communicator.rank() == 0 || communicator.rank() == odd;
  ASSIGN_OR_RETURN(const auto texts,
                   communicator.AllGatherBytes(asked ? text : ""));
  const std::vector<std::string> first = absl::StrSplit(texts[0], '\n');
  const std::vector<std::string> other = absl::StrSplit(texts[odd], '\n');
  // Only the last line of each is "no more gradients", so both have one here.
  const auto [ours, theirs] = std::ranges::mismatch(first, other);
  return absl::FailedPreconditionError(
      absl::StrCat("rank 0 has ", *ours, " where rank ", odd, " has ", *theirs,
                   "; give all ranks the same model and settings"));
}

}  // namespace gpumemd
